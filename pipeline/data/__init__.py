"""Data sets: one reader for each layout, and `open_data` to pick it."""

import os
from dataclasses import replace
from pathlib import Path

from pipeline import events
from pipeline.data import cifar, digits, fake, flowers, folders, named, tiny_imagenet
from pipeline.data.dataset import Data, Dataset
from pipeline.errors import BadInput, near_matches

__all__ = ["DIGITS", "FAKE", "NAMES", "Data", "Dataset", "open_data"]

DIGITS, FAKE = digits.NAME, fake.NAME
_BUILT_IN = {DIGITS: digits.read, FAKE: fake.read}
NAMES = (*_BUILT_IN, *named.SETS)
_LAYOUTS = (cifar.read, tiny_imagenet.read, flowers.read, folders.read)


def open_data(source: str) -> Data:
    """Open a set by name, or a path by its layout."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib raises on an unknown user)
    if source in _BUILT_IN:
        if path.is_dir():
            events.warn(f"'{source}' is the built-in data. For the folder of that name, write ./{source}.")
        return _BUILT_IN[source]()
    if source in named.SETS:
        if not path.is_dir():
            return _under_name(source, _read_folder(named.provide(source)))
        events.note(f"Taking '{source}' as the folder of that name, and not as the published set.")
    if path.is_file() and source.lower().endswith(cifar.ARCHIVE_SUFFIXES):
        return cifar.read_archive(path.resolve())
    if not source or not path.is_dir():
        cause = "is a file" if path.is_file() else "does not exist"
        raise BadInput(
            f"The data '{source}' {cause}.{near_matches(source, NAMES)} Name a folder of class folders, "
            f"or one of {', '.join(NAMES)}."
        )
    return _read_folder(path.resolve())


def _read_folder(root: Path) -> Data:
    for read in _LAYOUTS:
        if data := read(root):
            return data
    raise BadInput(f"There are no images in {root}. Put them in one folder for each class.")


def _under_name(name: str, data: Data) -> Data:
    """A bundle then names the set, which any machine can open, and not this machine's cache."""
    readers = {split: lambda split=split: replace(data.split(split), source=name) for split in data.readers}
    return replace(data, source=name, readers=readers, _read={})
