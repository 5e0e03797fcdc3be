"""Keeps what a scan of a large archive found, so that other ranks and later commands need not repeat it."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.archives.members import Archive
from pipeline.errors import BadInput

Scan = tuple[list[Any], str | None]
"""A JSON value for each member, and what is wrong with the archive, if anything."""

_MIN_BYTES = 4 * 10**6
_VERSION = 1


def cached(archive: Archive, scan: Callable[[], Scan], part: str = "") -> Scan:
    """`part` tells apart several scans of one archive. A cache that cannot be used only costs time."""
    if archive.size < _MIN_BYTES:
        return scan()
    # Copying and unpacking can keep a file's time of modification, but not that of its last change.
    changed_ns = Path(archive.path).stat().st_ctime_ns
    key = hashlib.sha256(json.dumps([_VERSION, archive, changed_ns, part]).encode()).hexdigest()
    name = f"{key[:32]}.json"
    with suppress(OSError, ValueError, BadInput):
        return json.loads(files.cache_folder("indexes", name).read_bytes()), None
    entries, damage = scan()
    if not damage:
        with suppress(OSError, BadInput):
            files.write_bytes(files.cache_folder("indexes", name), json.dumps(entries).encode())
    return entries, damage
