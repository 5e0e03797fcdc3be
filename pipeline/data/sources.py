"""Opens a data set by name, or picks the reader for a path."""

import os
from dataclasses import replace
from pathlib import Path

from pipeline import events
from pipeline.data import downloads, screening
from pipeline.data.dataset import DatasetSplits
from pipeline.data.readers import cifar, digits, fake, flowers, folders, lists, tiny_imagenet
from pipeline.errors import BadInput, near_matches

DIGITS, FAKE = digits.NAME, fake.NAME
_BUILT_IN = {DIGITS: digits.read, FAKE: fake.read}
NAMES = (*_BUILT_IN, *downloads.SETS)
_LAYOUTS = (cifar.read, tiny_imagenet.read, flowers.read, lists.read, folders.read)


def open_data(source: str, *, skip_bad: bool = False) -> DatasetSplits:
    """Open a set by name, or a path by its layout."""
    return _open(source).changed(screening.readable) if skip_bad else _open(source)


def _open(source: str) -> DatasetSplits:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib raises on an unknown user)
    if source in _BUILT_IN:
        if path.is_dir():
            events.warn(f"'{source}' is the built-in data. For the folder of that name, write ./{source}.")
        return _BUILT_IN[source]()
    if source in downloads.SETS:
        if not path.is_dir():
            # A bundle then names the set, which any machine can open, and not this machine's cache.
            found = _read_folder(downloads.provide(source)).changed(
                lambda images: replace(images, source=source)
            )
            return replace(found, source=source)
        events.note(f"Taking '{source}' as the folder of that name, and not as the published set.")
    if path.is_file() and source.lower().endswith(cifar.ARCHIVE_SUFFIXES):
        return cifar.read_archive(path.resolve())
    if path.is_file() and source.lower().endswith(lists.SUFFIXES):
        return lists.read_file(path.resolve())
    if not source or not path.is_dir():
        cause = "is a file" if path.is_file() else "does not exist"
        raise BadInput(
            f"The data '{source}' {cause}.{near_matches(source, NAMES)} Name a folder of class folders, "
            f"a list of files and labels, or one of {', '.join(NAMES)}."
        )
    return _read_folder(path.resolve())


def _read_folder(root: Path) -> DatasetSplits:
    for read in _LAYOUTS:
        if data := read(folders.unwrapped(root) if read in (lists.read, folders.read) else root):
            return data
    raise BadInput(f"There are no images in {root}. Put them in one folder for each class.")
