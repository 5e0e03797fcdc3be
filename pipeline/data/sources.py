"""Opens a data set by name, or picks the reader for a path."""

import os
from dataclasses import replace
from pathlib import Path

from pipeline import events
from pipeline.data import downloads, screening
from pipeline.data.column_choice import AUTOMATIC, ColumnChoice
from pipeline.data.dataset import DatasetSplits
from pipeline.data.readers import (
    cifar,
    cub,
    digits,
    fake,
    file_names,
    flowers,
    folders,
    lists,
    split_lists,
    tiny_imagenet,
)
from pipeline.data.tabular import list_rows
from pipeline.errors import BadInput, near_matches
from pipeline.images.reading import warn_of_other_files_under

DIGITS = digits.NAME
FAKE = fake.NAME
_BUILT_IN = {DIGITS: digits.read, FAKE: fake.read}
NAMES = (*_BUILT_IN, *downloads.SETS)


def open_data(source: str, columns: ColumnChoice = AUTOMATIC, *, skip_bad: bool = False) -> DatasetSplits:
    """Open a data set by its name, or a path by its layout."""
    data = file_names.labelled(open_layout(source, columns))
    return data.map(screening.readable) if skip_bad else data


def open_layout(source: str, columns: ColumnChoice) -> DatasetSplits:
    """Open data without looking for classes in its file names."""
    data = _open(source, columns)
    if not data.is_table:
        columns.refuse(f"{data.source} is not read from one")
    return replace(data, columns=columns)


def open_images(folder: Path) -> DatasetSplits | None:
    """Open a folder's images, whatever its tables say."""
    return folders.read(folders.unwrapped(folder.resolve()))


def is_table_file(source: str) -> bool:
    return source.lower().endswith(list_rows.SUFFIXES) and not Path(source).is_dir()


def _open(source: str, columns: ColumnChoice) -> DatasetSplits:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib raises on an unknown user)
    if source in _BUILT_IN:
        if path.is_dir():
            events.warn(f"'{source}' is the built-in data. For the folder of that name, write ./{source}.")
        return _BUILT_IN[source]()
    if source in downloads.SETS:
        if not path.is_dir():
            return _open_published(source)
        events.note(f"Taking '{source}' as the folder of that name, and not as the published data set.")
    if path.is_file() and source.lower().endswith(cifar.ARCHIVE_SUFFIXES):
        return cifar.read_archive(path.resolve())
    if path.is_file() and is_table_file(source):
        return lists.read_file(path.resolve(), columns)
    if not source or not path.is_dir():
        cause = "is a file" if path.is_file() else "does not exist"
        raise BadInput(
            f"The data '{source}' {cause}.{near_matches(source, NAMES)} Name a folder of class folders, "
            f"a list of files and labels, or one of {', '.join(NAMES)}."
        )
    return _read_folder(path.resolve(), columns)


def _open_published(name: str) -> DatasetSplits:
    # The source is the name, which any machine can open, and not the path in this machine's cache.
    data = _read_folder(downloads.provide(name))
    return replace(data.map(lambda dataset: replace(dataset, source=name)), source=name)


def _read_folder(root: Path, columns: ColumnChoice = AUTOMATIC) -> DatasetSplits:
    """Try each layout in turn. A reader returns None for a layout that is not its own."""
    data = cifar.read(root) or tiny_imagenet.read(root) or flowers.read(root) or cub.read(root)
    if data:
        return data
    unwrapped = folders.unwrapped(root)
    from_lists = lists.read(unwrapped, columns)
    if from_lists and from_lists.is_table:
        return from_lists
    data = split_lists.read(root) or from_lists or folders.read(unwrapped)
    if data is None:
        warn_of_other_files_under(root)
        raise BadInput(f"There are no images in {root}. Put them in one folder for each class.")
    return data
