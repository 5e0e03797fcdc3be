"""Writes a pack's folder. The only files that it ever replaces are those of an earlier pack."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline import files
from pipeline.errors import BadInput
from pipeline.images.reading import is_hidden

INDEX = "pack.json"
Contents = dict[str, str | bytes | Path]
"""For each file's name, its content or the file to copy."""


def require_empty_or_pack(folder: Path) -> None:
    if not folder.exists() or _files_in_index(folder):
        return
    if not folder.is_dir() or not all(is_hidden(path.name) for path in folder.iterdir()):
        raise BadInput(f"{folder} holds files that are not a pack. Choose an empty or new folder for --out.")


def write(folder: Path, contents: Contents, *, overwrite: bool) -> None:
    if any(_would_change(folder / name, content) for name, content in contents.items()):
        if not overwrite:
            raise BadInput(f"{folder} already holds another pack. Add --overwrite, or choose another --out.")
        _remove(folder, _old_files(folder))
    # The index is written first, so that running the command again can finish an interrupted pack.
    for name in sorted(contents, key=lambda name: name != INDEX):
        content = contents[name]
        with files.temporary_beside(folder / name) as temporary:
            if isinstance(content, Path):
                shutil.copyfile(content, temporary)
            else:
                temporary.write_bytes(_as_bytes(content))
            files.atomic_rename(temporary, folder / name)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _would_change(path: Path, content: str | bytes | Path) -> bool:
    """Whether the file exists with other content."""
    if not path.exists():
        return False
    if isinstance(content, Path):
        return files.sha256(path) != files.sha256(content)
    return files.sha256(path) != hashlib.sha256(_as_bytes(content)).hexdigest()


def _files_in_index(folder: Path) -> list[str]:
    """Return the files that pack.json lists, or none if another tool wrote a file of that name."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((folder / INDEX).read_bytes())
        if index["command"] == "pack":
            return list(map(str, index["files"]))
    return []


def _old_files(folder: Path) -> list[Path]:
    """Return the earlier pack's files, and any plan built from them, which Triton would keep serving."""
    listed = [folder / name for name in _files_in_index(folder) if name != INDEX]
    plans = [path.with_suffix(".plan") for path in listed if path.suffix == ".onnx"]
    return listed + plans


def _remove(folder: Path, paths: Iterable[Path]) -> None:
    """Delete those of the files that are inside `folder`, and the subfolders that this leaves empty."""
    root = folder.resolve()
    for path in paths:
        parent = path.parent.resolve()
        if not parent.is_relative_to(root) or not path.is_file():
            continue
        path.unlink()
        # Triton would take an empty folder for a broken model.
        while parent != root and not any(parent.iterdir()):
            parent.rmdir()
            parent = parent.parent
