"""Data sets: one reader for each layout, and `open_data` to pick it."""

import os
from pathlib import Path

from pipeline import events
from pipeline.data import cifar, digits, fake, folders, tiny_imagenet
from pipeline.data.dataset import Data, Dataset
from pipeline.errors import BadInput, near_matches

__all__ = ["DIGITS", "FAKE", "Data", "Dataset", "open_data"]

DIGITS, FAKE = digits.NAME, fake.NAME
_BUILT_IN = {DIGITS: digits.read, FAKE: fake.read}
_LAYOUTS = (cifar.read, tiny_imagenet.read, folders.read)


def open_data(source: str) -> Data:
    """Open a built-in set by name, or a folder by its layout."""
    if source in _BUILT_IN:
        if Path(source).is_dir():
            events.warn(f"'{source}' is the built-in data. For the folder of that name, write ./{source}.")
        return _BUILT_IN[source]()
    root = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib raises on an unknown user)
    if not source or not root.is_dir():
        cause = "is a file" if root.is_file() else "does not exist"
        raise BadInput(
            f"The data '{source}' {cause}.{near_matches(source, _BUILT_IN)} Name a folder of class folders, "
            f"a folder of CIFAR batches, or {DIGITS}."
        )
    for read in _LAYOUTS:
        if data := read(root.resolve()):
            return data
    raise BadInput(f"There are no images in {source}. Put them in one folder for each class.")
