"""Finds the smallest part of a Parquet file from which one value can be read.

pyarrow reads no less than a row group, which a shuffled epoch would decode for each image. But a value
lies whole in one page, and Snappy packs a page in blocks of 64 kB that can be unpacked on their own.
"""

import functools
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pipeline.archives.members import Archive, read_exactly

_UNCOMPRESSED = "uncompressed"
_SNAPPY = "snappy"
_SNAPPY_BLOCK = 1 << 16
# Field numbers in parquet.thrift: of PageHeader, and then of DataPageHeaderV2.
_UNPACKED_SIZE, _STORED_SIZE, _V2_HEADER = 2, 3, 8
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7
# The types of Thrift's compact protocol that page headers use.
_TRUE, _FALSE, _BINARY, _STRUCT = 1, 2, 8, 12
_INTEGERS = (4, 5, 6)


class PageSlice(NamedTuple):
    """The bytes at `offset` unpack to `unpacked_size` bytes, of which the value is `size` from `start`."""

    offset: int
    stored_size: int
    codec: str
    unpacked_size: int
    start: int
    size: int

    @property
    def is_slow(self) -> bool:
        """Whether a read must unpack far more than the value, as with any codec but Snappy."""
        return self.unpacked_size > 8 * self.size + 2**21

    def read(self, archive: Archive, file: BinaryIO) -> bytes:
        if self.codec == _UNCOMPRESSED:
            return read_exactly(file, self.offset, self.size)
        if self.codec == _SNAPPY:
            blocks = _as_varint(self.unpacked_size) + read_exactly(file, self.offset, self.stored_size)
            content = _unpack(blocks, self.codec, self.unpacked_size)
        else:
            content = _whole_page(archive, self.offset, self.stored_size, self.codec, self.unpacked_size)
        return content[self.start : self.start + self.size]


class Page:
    def __init__(self, offset: int, stored: bytes, codec: str, unpacked_size: int) -> None:
        self._offset = offset
        self._codec = codec
        self.content = stored if codec == _UNCOMPRESSED else _unpack(stored, codec, unpacked_size)
        stored_starts, starts = _snappy_blocks(stored) if codec == _SNAPPY else ([0], [0])
        self._stored_bounds = [*stored_starts, len(stored)]
        self._bounds = [*starts, len(self.content)]

    def slice(self, start: int, size: int) -> PageSlice:
        if self._codec == _UNCOMPRESSED:
            return PageSlice(self._offset + start, size, self._codec, size, 0, size)
        first = bisect_right(self._bounds, start) - 1
        last = bisect_left(self._bounds, start + size)
        return PageSlice(
            offset=self._offset + self._stored_bounds[first],
            stored_size=self._stored_bounds[last] - self._stored_bounds[first],
            codec=self._codec,
            unpacked_size=self._bounds[last] - self._bounds[first],
            start=start - self._bounds[first],
            size=size,
        )


def pages(file: BinaryIO, chunk: Any) -> Iterator[Page]:
    """Yield the pages of a column chunk, given pyarrow's metadata of it."""
    codec = {"LZ4": "lz4_raw"}.get(chunk.compression, chunk.compression.lower())
    offset = chunk.dictionary_page_offset or chunk.data_page_offset
    end = offset + chunk.total_compressed_size
    while offset < end:
        file.seek(offset)
        header = _read_struct(file)
        v2_header = header.get(_V2_HEADER, {})
        level_bytes = v2_header.get(_DEFINITION_BYTES, 0) + v2_header.get(_REPETITION_BYTES, 0)
        start = file.tell() + level_bytes
        offset = file.tell() + header[_STORED_SIZE]
        if not start <= offset <= end:
            raise ValueError("a page has an impossible size")
        page_codec = codec if v2_header.get(_IS_COMPRESSED, True) else _UNCOMPRESSED
        unpacked_size = header[_UNPACKED_SIZE] - level_bytes
        if unpacked_size:
            yield Page(start, read_exactly(file, start, offset - start), page_codec, unpacked_size)


def _unpack(stored: bytes, codec: str, size: int) -> bytes:
    import pyarrow

    content: bytes = pyarrow.decompress(stored, size, codec, asbytes=True)
    return content


@functools.lru_cache(maxsize=2)
def _whole_page(archive: Archive, offset: int, stored_size: int, codec: str, size: int) -> bytes:
    with Path(archive.path).open("rb") as file:
        return _unpack(read_exactly(file, offset, stored_size), codec, size)


def _snappy_blocks(stored: bytes) -> tuple[list[int], list[int]]:
    """Return where each block starts in a valid Snappy stream, and in what the stream unpacks to."""
    position = 1
    while stored[position - 1] & 0x80:  # the stream starts with its unpacked size
        position += 1
    stored_starts = []
    starts = []
    unpacked = 0
    while position < len(stored):
        if unpacked % _SNAPPY_BLOCK == 0:
            stored_starts.append(position)
            starts.append(unpacked)
        tag = stored[position]
        position += 1
        kind = tag & 3
        length = (tag >> 2) + 1
        if kind == 0:  # literal bytes
            if length > 60:
                width = length - 60
                length = int.from_bytes(stored[position : position + width], "little") + 1
                position += width
            position += length
        else:  # a copy of earlier bytes
            width = 4 if kind == 3 else kind
            distance = int.from_bytes(stored[position : position + width], "little")
            position += width
            if kind == 1:
                length = (tag >> 2 & 7) + 4
                distance += tag >> 5 << 8
            while unpacked - distance < starts[-1]:  # the format lets a copy reach into an earlier block
                stored_starts.pop()
                starts.pop()
        unpacked += length
    return stored_starts, starts


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """Read a struct in Thrift's compact protocol, and return its numbers, flags and structs by field."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _read_signed(file)
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number] = _read_signed(file)
        elif kind == _STRUCT:
            fields[number] = _read_struct(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file), os.SEEK_CUR)
        else:
            raise ValueError("a page header cannot be read")
    return fields


def _read_signed(file: BinaryIO) -> int:
    zigzag = _read_varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _as_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
