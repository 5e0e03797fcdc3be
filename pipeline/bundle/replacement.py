"""Replaces a bundle so that, whenever the command is stopped, the folder opens as the old or the new one.

The new bundle is written to a hidden folder inside the old. Renaming that folder commits it, and its files
are then moved into place. If that is interrupted, the next command to open the bundle finishes it.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline import events, files
from pipeline.bundle.compression import ORIGINAL
from pipeline.bundle.manifest import MANIFEST, TENSORBOARD, inside, manifest_lock, read_manifest
from pipeline.errors import BadInput

_STAGING = ".pipe-staging"
_COMMITTED = ".pipe-committed"


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield a folder for a new bundle, which replaces the one in `path` unless the block raises."""
    folder = path / _STAGING
    with FileLock(path / f"{_STAGING}.lock"):
        finish_if_interrupted(path)
        shutil.rmtree(folder, ignore_errors=True)  # a killed command may have left one
        try:
            yield folder
            with manifest_lock(path):
                _clear_the_way(folder, path)
                folder.rename(path / _COMMITTED)
                _move_into_place(path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def finish_if_interrupted(path: Path) -> None:
    if (path / _COMMITTED).is_dir():
        with manifest_lock(path):
            _move_into_place(path)


def _clear_the_way(folder: Path, path: Path) -> None:
    """Set aside the user's own files that the new bundle's would replace."""
    old_paths = _paths_of_old_bundle(path)
    in_the_way = []
    for name, record in read_manifest(folder).files.items():
        target = inside(path, name)
        if target.is_file() and target not in old_paths and files.sha256(target) != record.sha256:
            in_the_way.append(target)
    if (folder / ORIGINAL).exists() and (path / ORIGINAL).exists() and not _holds_original(path):
        in_the_way.append(path / ORIGINAL)
    for target in in_the_way:
        kept = files.set_aside(target)
        events.warn(f"{target} is not in the bundle's manifest, so it is kept as {kept.name}.")


def _holds_original(path: Path) -> bool:
    """Whether this is a compressed bundle, with its original in a folder of its own."""
    with suppress(BadInput):
        return read_manifest(path).compression is not None and not (path / ORIGINAL).is_symlink()
    return False


def _move_into_place(path: Path) -> None:
    """Each step can be repeated. The manifest moves last, since it says which files are the old ones."""
    folder = path / _COMMITTED
    if (folder / MANIFEST).is_file():
        new_paths = {name: inside(path, name) for name in read_manifest(folder).files}
        for name, target in new_paths.items():
            if (folder / name).exists():
                target.parent.mkdir(exist_ok=True)
                files.atomic_rename(folder / name, target)
        has_new_original = (folder / ORIGINAL).exists()
        if _holds_original(path) and (has_new_original or not _holds_original(folder)):
            shutil.rmtree(path / ORIGINAL, ignore_errors=True)
        if has_new_original:
            (folder / ORIGINAL).rename(path / ORIGINAL)
        for old in set(_paths_of_old_bundle(path)) - set(new_paths.values()):
            with suppress(PermissionError):  # on Windows, while TensorBoard reads it
                old.unlink(missing_ok=True)
        files.atomic_rename(folder / MANIFEST, path / MANIFEST)
    shutil.rmtree(folder, ignore_errors=True)


def _paths_of_old_bundle(path: Path) -> list[Path]:
    """Return the files of the bundle, with its TensorBoard logs. Empty if its manifest is damaged."""
    try:
        names = list(read_manifest(path).files)
    except BadInput:
        return []
    if names:
        names += [f"{TENSORBOARD}/{log.name}" for log in path.glob(f"{TENSORBOARD}/events.out.tfevents.*")]
    return [inside(path, name) for name in names]
