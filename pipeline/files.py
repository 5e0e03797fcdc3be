"""Hashing and atomic writing."""

import codecs
import glob
import hashlib
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput, is_disk_full

_TRIES_ON_WINDOWS = 20
_NUMBERS = re.compile(r"\[\n([-+.,e\d\s]+)\]")  # no string holds a bare newline


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A hidden name beside `path` to write to. It is removed unless it was published."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def remove_temporaries_of(path: Path) -> None:
    """Those that a kill left. Only for the one process that may write `path` just now."""
    for temporary in path.parent.glob(f".draft-{'?' * 8}-{glob.escape(path.name)}"):
        temporary.unlink(missing_ok=True)


def atomic_rename(temporary: Path, path: Path) -> None:
    """Put `draft` in the place of `path` in one step, once its bytes are on the disk."""
    with temporary.open("r+b") as file:
        os.fsync(file.fileno())
    # Windows replaces no file that is open, as one is for a moment when it is read or scanned.
    for _ in range(_TRIES_ON_WINDOWS if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(0.1)
    temporary.replace(path)


def read_bytes(path: Path, most_mb: int) -> bytes:
    if (size := path.stat().st_size) > most_mb * 10**6:
        raise BadInput(
            f"{path} has {size / 1e6:,.0f} MB, and such a file may have {most_mb:,}. Check that it is the "
            "right one."
        )
    with path.open("rb") as file:
        return file.read(size or most_mb * 10**6)  # a device or a pipe has no size


def read_text(path: Path, most_mb: int) -> str:
    """A file that a person wrote: UTF-8, or what Windows saves, which starts with a byte-order mark."""
    raw = read_bytes(path, most_mb)
    try:
        return raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def encoding_of(raw: bytes) -> str:
    return "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def matching(paths: Iterable[Path]) -> list[Path]:
    """With wildcards expanded, which Windows' shells leave to the program."""

    def matches(path: Path) -> list[Path]:
        return [] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 (it may be absolute)

    return [match for path in paths for match in matches(path) or [path]]


def takes_files(folder: Path) -> bool:
    """By trying: os.access knows nothing of Windows' permissions."""
    try:
        with temporary_beside(folder / "trial") as temporary:
            temporary.touch()
    except OSError as error:
        return is_disk_full(error)
    return True


def known_fields(kind: Any, document: dict[str, Any]) -> dict[str, Any]:
    """Those that this dataclass has. A later version may have added others."""
    return {field.name: document[field.name] for field in fields(kind) if field.name in document}


def to_json(document: Any) -> str:
    """A list of numbers, such as a label for each image, takes one line."""
    text = json.dumps(document, indent=1, allow_nan=False)
    return _NUMBERS.sub(lambda found: f"[{' '.join(found[1].split())}]", text) + "\n"


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with temporary_beside(path) as temporary:
        temporary.write_bytes(content)
        atomic_rename(temporary, path)


def write_json(path: Path, document: Any) -> None:
    write_bytes(path, to_json(document).encode())


def cache_folder(*parts: str) -> Path:
    """Where pipe keeps what it can fetch or make again: data sets, resized photos and kernel timings."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipe"
    return Path(os.environ.get("PIPE_CACHE") or usual).expanduser().absolute().joinpath(*parts)
