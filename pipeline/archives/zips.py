"""Indexes a zip file from its central directory."""

import lzma
import stat
import struct
import zipfile
import zlib
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from pipeline.archives.members import Archive, Index, read_exactly
from pipeline.errors import BadInput

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field
_IS_ENCRYPTED = 0x1
_IS_UTF8 = 0x800
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class _Entry(NamedTuple):
    """What it takes to read a member with no ZipFile, which would read the whole directory again."""

    header_offset: int
    method: int
    stored_size: int
    size: int
    crc: int

    def read(self, archive: Archive, file: BinaryIO) -> bytes:
        lengths = _LOCAL_HEADER.unpack(read_exactly(file, self.header_offset, _LOCAL_HEADER.size))
        file.seek(self.header_offset + _LOCAL_HEADER.size + sum(lengths))
        info = zipfile.ZipInfo()
        info.compress_type = self.method
        info.compress_size = self.stored_size
        info.file_size = self.size
        info.CRC = self.crc
        try:
            with zipfile.ZipExtFile(file, "r", info) as member:
                return member.read(self.size)
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
            raise OSError("its bytes in the archive are damaged") from error


def index(archive: Archive) -> Index:
    try:
        with zipfile.ZipFile(archive.path) as zipped:
            infos = [info for info in zipped.infolist() if not info.filename.endswith(("/", "\\"))]
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return Index(archive, {}, damage="the list of files at its end cannot be read")
    if any(info.flag_bits & _IS_ENCRYPTED or info.compress_type not in _METHODS for info in infos):
        raise BadInput(
            f"{archive.path} has a password, or a compression such as Deflate64 that pipe cannot read. "
            "Unpack it, and name the folder."
        )
    return Index.of(archive, ((_name(info), _entry(info)) for info in infos))


def _name(info: zipfile.ZipInfo) -> str:
    if not info.flag_bits & _IS_UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 and does not say so
            return info.filename.encode("cp437").decode()
    return info.filename


def _entry(info: zipfile.ZipInfo) -> _Entry | None:
    if stat.S_ISLNK(info.external_attr >> 16):
        return None
    return _Entry(info.header_offset, info.compress_type, info.compress_size, info.file_size, info.CRC)
