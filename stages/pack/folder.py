"""Writes a pack's files, and replaces nothing but an earlier pack's."""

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


def require_free(folder: Path) -> None:
    is_empty = not folder.exists() or (
        folder.is_dir() and all(is_hidden(each.name) for each in folder.iterdir())
    )
    if not (is_empty or _index_of(folder)):
        raise BadInput(f"{folder} holds files that are not a pack. Choose an empty or new folder for --out.")


def write(folder: Path, contents: Contents, *, overwrite: bool) -> None:
    """The index comes first, so that the same command can finish a pack that was cut short."""
    if any((folder / name).exists() and not _holds(folder / name, each) for name, each in contents.items()):
        if not overwrite:
            raise BadInput(f"{folder} already holds another pack. Add --overwrite, or choose another --out.")
        _remove(folder, _listed_in(folder))
    for name in sorted(contents, key=lambda name: name != INDEX):
        with files.temporary_beside(folder / name) as temporary:
            if isinstance(content := contents[name], Path):
                shutil.copyfile(content, temporary)
            else:
                temporary.write_bytes(_as_bytes(content))
            files.atomic_rename(temporary, folder / name)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _holds(path: Path, content: str | bytes | Path) -> bool:
    wanted = (
        files.sha256(content) if isinstance(content, Path) else hashlib.sha256(_as_bytes(content)).hexdigest()
    )
    return files.sha256(path) == wanted


def _index_of(folder: Path) -> list[str]:
    """Empty unless pipe wrote it: other tools have a file of the same name."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((folder / INDEX).read_bytes())
        if index["command"] == "pack":
            return list(map(str, index["files"]))
    return []


def _listed_in(folder: Path) -> list[Path]:
    """With any plan that was built from the old model, which would go on serving it."""
    listed = [folder / name for name in _index_of(folder) if name != INDEX]
    return listed + [path.with_suffix(".plan") for path in listed if path.suffix == ".onnx"]


def _remove(folder: Path, paths: Iterable[Path]) -> None:
    root = folder.resolve()
    for path in (path for path in paths if path.parent.resolve().is_relative_to(root) and path.is_file()):
        path.unlink()
        for parent in (
            each for each in path.parent.resolve().joinpath(path.name).parents if root in each.parents
        ):
            if not any(parent.iterdir()):  # Triton would take it for a broken model
                parent.rmdir()
