"""Indexes a tar file from its headers."""

import tarfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pipeline import events
from pipeline.archives import index_cache
from pipeline.archives.members import Archive, Index, read_exactly
from pipeline.errors import BadInput

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.lz4")
_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MAX_PADDING = 2**22


class _Span(NamedTuple):
    offset: int
    size: int

    def read(self, archive: Archive, file: BinaryIO) -> bytes:
        return read_exactly(file, self.offset, self.size)


def index(archive: Archive) -> Index:
    entries, damage = index_cache.cached(archive, lambda: _scan(archive))
    return Index.of(archive, ((name, _Span(*span) if span else None) for name, span in entries), damage)


def compressed(path: str | Path) -> BadInput:
    return BadInput(
        f"{path} is a compressed tar, which cannot be read in place. Decompress it to a plain .tar, as "
        "gunzip does, or unpack it and name the folder."
    )


def _scan(archive: Archive) -> index_cache.Scan:
    entries: list[tuple[str, _Span | None]] = []
    spans: dict[str, _Span] = {}
    with Path(archive.path).open("rb") as file:
        if file.read(8).startswith(_COMPRESSED_STARTS):
            raise compressed(archive.path)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
                for member in tar:
                    events.heartbeat()
                    span = spans.get(member.linkname) if member.islnk() else None
                    if member.isreg() and not member.issparse():
                        if member.offset_data + member.size > archive.size:
                            return entries, f"it ends inside {member.name}"
                        span = spans[member.name] = _Span(member.offset_data, member.size)
                    if not member.isdir():
                        entries.append((member.name, span))
                end = tar.offset
        except (tarfile.TarError, ValueError) as error:
            return entries, str(error)
        # tarfile takes a header that is cut off or garbled for the end, which is really marked by zeros.
        file.seek(end)
        rest = file.read(_MAX_PADDING)
    is_whole = tarfile.BLOCKSIZE <= len(rest) < _MAX_PADDING and not rest.strip(b"\0")
    return entries, None if is_whole else f"it has no valid header or end mark at byte {end:,}"
