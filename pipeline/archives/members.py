"""A file in an archive: a path such as photos.zip/cat/1.jpg, which also knows where its bytes lie."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from pipeline import events
from pipeline.errors import BadInput

_MAX_BYTES = 2 * 10**9


class Archive(NamedTuple):
    """One version of an archive file."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: str | Path) -> "Archive":
        status = Path(path).stat()
        return cls(str(path), status.st_size, status.st_mtime_ns)


class Location(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, archive: Archive, file: BinaryIO) -> bytes:
        """Return the member's bytes. Raises OSError if they are damaged."""


class Member(str):
    """It is pickled with its location, so a child process needs no index."""

    __slots__ = ("archive", "location")
    archive: Archive
    location: Location

    @classmethod
    def of(cls, archive: Archive, name: str, location: Location) -> "Member":
        member = cls(f"{archive.path}/{name}".replace("/", os.sep))
        member.archive = archive
        member.location = location
        return member

    def read(self) -> bytes:
        """Each read opens the archive anew, so threads and child processes share no file position."""
        if self.location.size > _MAX_BYTES:
            raise OSError(f"it is over {_MAX_BYTES // 10**9} GB")
        with open(self.archive.path, "rb") as file:  # noqa: PTH123 (pathlib is slow for a million files)
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.archive.size, self.archive.modified_ns):
                raise OSError("its archive changed while pipe was reading it")
            return self.location.read(self.archive, file)


@dataclass(frozen=True, eq=False)
class Index:
    archive: Archive
    members: dict[str, Member]
    """By name within the archive, with "/" between folders, in stored order."""
    passed_over: int = 0
    damage: str | None = None
    """What is wrong with the archive. `members` then has those that can still be read."""

    @classmethod
    def of(
        cls, archive: Archive, entries: Iterable[tuple[str, Location | None]], damage: str | None = None
    ) -> "Index":
        """An entry with no location is not a plain file. Of two with one name, the later one counts."""
        members = {}
        count = 0
        for stored_name, location in entries:
            count += 1
            name = plain_name(stored_name)
            if name and location:
                members[name] = Member.of(archive, name, location)
        return cls(archive, members, count - len(members), damage)

    def check(self, *, skip_bad: bool) -> None:
        """Refuse a damaged archive, and say what was passed over."""
        if self.damage:
            report_damage(self.archive.path, self.damage, len(self.members), skip_bad=skip_bad)
        if self.passed_over:
            events.warn(
                f"Left out {self.passed_over:,} member(s) of {self.archive.path} that are links, have no "
                "content, have a later member's name, or have a name that leads out of the archive."
            )


def report_damage(path: str | Path, damage: str, intact: int, *, skip_bad: bool) -> None:
    problem = f"{path} is damaged or cut short: {damage}."
    if not skip_bad:
        raise BadInput(f"{problem} Copy or download it again, or leave out the damaged part with --skip-bad.")
    kept = f"Only {intact:,} file(s) in it can be used." if intact else "It is left out."
    events.warn(f"{problem} {kept}")


def plain_name(stored_name: str) -> str | None:
    """Return a name with no leading "/" or "./", or None if it could lead out of the archive."""
    parts = [part for part in stored_name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in stored_name or any(os.path.splitdrive(part)[0] for part in parts):
        return None
    return "/".join(parts) or None


def read_exactly(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    content = file.read(size)
    if len(content) != size:
        raise OSError("its archive is cut short")
    return content
