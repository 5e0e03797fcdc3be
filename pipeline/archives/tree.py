"""The file system with each zip and tar file as a folder, so that photos.zip/cat/1.jpg is a path.

Every image's bytes are opened here. A path that enters an archive is only ever looked up in its index.
"""

import functools
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pipeline import files
from pipeline.archives import parquet, tars, zips
from pipeline.archives.members import Archive, Index, Member
from pipeline.errors import BadInput

TAR, ZIP, PARQUET = SUFFIXES = (".tar", ".zip", ".parquet")
_ARCHIVE_END = re.compile(rf"\.(tar|zip|parquet)(?={re.escape(os.sep)}|$)", re.IGNORECASE)

AnyPath = str | Path


class Entry(NamedTuple):
    name: str
    is_folder: bool


def archive_of(path: AnyPath) -> Path | None:
    """Return the archive that this path is, or lies in."""
    text = str(path)
    candidates = (Path(text[: match.end()]) for match in _ARCHIVE_END.finditer(text))
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113


def index(path: Path) -> Index:
    """Return the index of a zip or tar file."""
    return _index(Archive.at(path))


def located(path: str) -> str:
    """Return the Member that a path names, or else the path as it is."""
    archive = None if isinstance(path, Member) else archive_of(path)
    if archive is None:
        return path
    name = _name_in(archive, path)
    if archive.suffix.lower() == PARQUET:
        return parquet.index(Archive.at(archive), unquote(name.partition("/")[0])).members.get(name, path)
    return index(archive).members.get(name, path)


def member_bytes(path: AnyPath) -> bytes | None:
    """Return a member's bytes, or None for a path that is in no archive. Raises OSError."""
    member = located(path if isinstance(path, str) else str(path))
    if isinstance(member, Member):
        return member.read()
    if archive_of(path):
        raise FileNotFoundError("the archive has no such file")
    return None


def open_file(path: AnyPath) -> io.BufferedReader | io.BytesIO:
    content = member_bytes(path)
    return Path(path).open("rb") if content is None else io.BytesIO(content)


def read_text(path: Path, most_mb: int) -> str:
    member = located(str(path))
    if not isinstance(member, Member):
        return files.read_text(path, most_mb)
    if member.location.size > most_mb * 10**6:
        raise BadInput(f"{path} is over the limit of {most_mb:,} MB. Check that it is the right file.")
    try:
        raw = member.read()
        return raw.decode(files.encoding_of(raw))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error}. Copy or download the archive again.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def is_file(path: AnyPath) -> bool:
    """Whether it is a member or a plain file. An archive is neither."""
    if isinstance(path, Member):
        return True
    if archive_of(path):
        return isinstance(located(str(path)), Member)
    return os.path.isfile(path)  # noqa: PTH113 (pathlib is slow for a million files)


def is_folder(path: Path) -> bool:
    archive = archive_of(path)
    if archive is None:
        return path.is_dir()
    return archive.suffix.lower() != PARQUET and _name_in(archive, path) in _folders(index(archive))


def exists(path: Path) -> bool:
    return is_file(path) or is_folder(path)


def entries(folder: Path) -> Iterator[Entry]:
    archive = archive_of(folder)
    if archive:
        yield from map(Entry._make, _folders(index(archive)).get(_name_in(archive, folder), {}).items())
        return
    with os.scandir(folder) as listing:
        for entry in listing:
            try:
                is_subfolder = entry.is_dir()
            except OSError:  # a link to itself
                is_subfolder = False
            yield Entry(entry.name, is_subfolder)


def walk(folder: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like os.walk, which here follows links and raises its errors."""
    if archive_of(folder) is None:
        yield from os.walk(folder, followlinks=True, onerror=_reraise)
        return
    pending = [folder]
    while pending:
        parent = pending.pop()
        listing = list(entries(parent))
        subfolders = [entry.name for entry in listing if entry.is_folder]
        yield str(parent), subfolders, [entry.name for entry in listing if not entry.is_folder]
        pending += [parent / name for name in reversed(subfolders)]


def _reraise(error: OSError) -> None:
    raise error


def _name_in(archive: Path, path: AnyPath) -> str:
    return "/".join(Path(path).parts[len(archive.parts) :])


@functools.lru_cache(maxsize=8)
def _index(archive: Archive) -> Index:
    return zips.index(archive) if archive.path.lower().endswith(ZIP) else tars.index(archive)


@functools.lru_cache(maxsize=2)
def _folders(archive_index: Index) -> dict[str, dict[str, bool]]:
    """Return the names in each folder, and whether each is a folder too."""
    folders: dict[str, dict[str, bool]] = {"": {}}
    for name in archive_index.members:
        is_subfolder = False
        while name:
            name, _, child = name.rpartition("/")
            is_known = name in folders
            folders.setdefault(name, {})[child] = is_subfolder
            if is_known:
                break
            is_subfolder = True
    return folders
