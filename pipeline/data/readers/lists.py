"""Images that a list labels: CSV, TSV, or lines of a file and a class, as in ImageNet's val.txt."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline import events, files
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.labels import fold, is_number
from pipeline.data.readers import folders
from pipeline.data.tabular import columns, tables
from pipeline.data.tabular.columns import ListSample, NotAList
from pipeline.data.tabular.finder import ImageFinder
from pipeline.data.tabular.headings import IMAGE_LIST
from pipeline.errors import BadInput
from pipeline.images.reading import SUFFIXES as IMAGE_SUFFIXES
from pipeline.images.reading import is_hidden

SUFFIXES = (".csv", ".tsv", ".txt")
_MAX_MB = 2000
_SAMPLE_BYTES = 1 << 16
_MAX_LISTS = 20  # more than this are captions or boxes, with a file for each image
_MAX_CLASSES_PER_IMAGE = 0.9  # more than this are captions, or the table describes classes
_PREDICTIONS_NAME = re.compile(r"submission|predictions?(?![a-z])", re.IGNORECASE)
_FILE_AND_REST = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?\s+(.+)', re.IGNORECASE)

_Readers = dict[str, Callable[[], Dataset]]


class _ImageList(NamedTuple):
    path: Path
    entries: dict[str, list[tuple[str, str]]]
    """For each split, the listed file names with their labels."""
    class_numbers: dict[str, int]
    """By folded class name, if the list has both names and numbers."""
    fallback_split: str | None = None
    """Another split whose folder is searched too, since this list was held out from its images."""

    def file_names(self) -> set[str]:
        return {name for entries in self.entries.values() for name, _ in entries}


def read(root: Path) -> DatasetSplits | None:
    """Read a folder that holds lists. A split that has class folders uses those, unless a list disagrees."""
    paths = sorted(
        Path(entry.path)
        for entry in os.scandir(root)
        if entry.name.lower().endswith(SUFFIXES) and not is_hidden(entry.name)
    )
    if not paths or len(paths) > _MAX_LISTS:
        return None
    paths = [path for path in paths if path.is_file() and not _PREDICTIONS_NAME.search(path.stem)]
    finder = ImageFinder(root)
    split_folders = {ALL_SPLIT: root} | folders.named_splits(root)
    with_class_folders = {split for split, folder in split_folders.items() if folders.has_classes(folder)}

    readers: _Readers = {}
    from_folders = folders.read(root) if with_class_folders else None
    if from_folders:
        for split, reader in from_folders.readers.items():
            lists = [path for path in paths if split == ALL_SPLIT or _split_of(path) in (split, ALL_SPLIT)]
            readers[split] = partial(_read_checked_folders, reader, split_folders[split], lists, finder)
        if ALL_SPLIT in with_class_folders:
            paths = []
        else:
            paths = [path for path in paths if _split_of(path) not in (ALL_SPLIT, *with_class_folders)]

    for image_list in _parse_lists(paths, finder):
        for split, reader in _readers(root, image_list, finder).items():
            if split not in with_class_folders:
                readers[split] = reader
    return DatasetSplits(str(root), readers) if readers else None


def read_file(path: Path) -> DatasetSplits:
    """Read the one list that the user named."""
    if _PREDICTIONS_NAME.search(path.stem):
        events.warn(
            f"The name of {path} suggests predictions or placeholders. They are taken as the true labels."
        )
    finder = ImageFinder(path.parent)
    image_list = _parse_list(path, finder, ALL_SPLIT)
    return DatasetSplits(str(path), _readers(path, image_list, finder))


def _split_of(path: Path) -> str:
    """Return the split that a list's file name gives, as in train.csv or valLabels.txt."""
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem):
        stem = re.sub(r"(labels?|list|set|data)$", "", word.lower())
        if stem in folders.SPLIT_NAMES:
            return folders.SPLIT_NAMES[stem]
    return ALL_SPLIT


def _parse_lists(paths: list[Path], finder: ImageFinder) -> list[_ImageList]:
    """Parse those of the files that label images."""
    chosen = _choose_list_per_split(paths, finder)
    if chosen:
        events.note(f"Taking the labels from {' and '.join(map(str, chosen.values()))}.")
    lists = {split: _parse_list(path, finder, split) for split, path in chosen.items()}
    if {"train", "val"} <= lists.keys() and lists["train"].file_names().isdisjoint(lists["val"].file_names()):
        lists["val"] = lists["val"]._replace(fallback_split="train")
    return list(lists.values())


def _choose_list_per_split(paths: list[Path], finder: ImageFinder) -> dict[str, Path]:
    samples = list(filter(None, (_read_sample(path, finder) for path in paths)))
    by_split = defaultdict(list)
    for sample in samples:
        if not _lacks_training_label(sample, samples) and _label_column(sample) is not None:
            by_split[_split_of(sample.path)].append(sample.path)
    if len(by_split) > 1:
        by_split.pop(ALL_SPLIT, None)
    for candidates in by_split.values():
        if len(candidates) > 1:
            raise BadInput(f"{' and '.join(map(str, candidates))} both list images. Name one as --data.")
    return {split: path for split, (path,) in by_split.items()}


def _label_column(sample: ListSample) -> int | None:
    try:
        return columns.columns_of(sample).label
    except NotAList:
        return None


def _lacks_training_label(sample: ListSample, samples: list[ListSample]) -> bool:
    """Whether this is a contest's test list, which has the training list's columns except the label."""
    if _split_of(sample.path) not in ("val", "test") or not sample.heading or sample.has_label_heading:
        return False
    for other in samples:
        split = _split_of(other.path)
        is_training_list = split == "train" or (split == ALL_SPLIT and other.has_label_heading)
        if not (is_training_list and other.heading):
            continue
        column = _label_column(other)
        if column is not None and other.heading[column] not in sample.heading:
            events.note(
                f"Ignoring {sample.path}, which lacks the '{other.heading[column]}' column of "
                f"{other.path.name}."
            )
            return True
    return False


def _read_sample(path: Path, finder: ImageFinder) -> ListSample | None:
    """Parse the start of a file. Returns None if it does not list images."""
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    text = start.decode(files.encoding_of(start), errors="ignore")
    if len(start) == _SAMPLE_BYTES:  # the last line may be cut off
        text = text.rpartition("\n")[0] or text
    # A README may leave a quote open. If this is a list, the full parse reports the quote.
    text = "\n".join(line.replace('"', "") if line.count('"') % 2 else line for line in text.splitlines())
    rows = [cells for _, cells in islice(_rows(path, text), columns.SAMPLE_ROWS)]
    try:
        return columns.parse_sample(path, rows, finder.find_anywhere)
    except NotAList:
        return None


def _rows(path: Path, text: str) -> Iterator[tables.NumberedRow]:
    for number, cells in tables.rows(path, text, "\t;,|"):
        if len(cells) == 1:  # separated by spaces, which a file name may contain too
            match = _FILE_AND_REST.fullmatch(cells[0])
            cells = list(match.groups()) if match else cells[0].split(maxsplit=1)
        yield number, cells


def _parse_list(path: Path, finder: ImageFinder, default_split: str) -> _ImageList:
    rows = _rows(path, files.read_text(path, _MAX_MB))
    first_rows = list(islice(rows, columns.SAMPLE_ROWS))
    sample = columns.parse_sample(path, [cells for _, cells in first_rows], finder.find_anywhere)
    column = columns.columns_of(sample)
    if sample.heading:
        _, heading = first_rows[sample.title_rows - 1]
        if not IMAGE_LIST.count_known(heading):
            events.note(f"Taking '{', '.join(heading)}' in {path} as a heading.")

    entries = defaultdict(list)
    labels_and_numbers = set()
    last_column = max(index for index in column if index is not None)
    for line, cells in chain(first_rows[sample.title_rows :], rows):
        if len(cells) <= last_column or not (cells[column.file] and cells[column.label]):
            raise BadInput(
                f"Line {line} of {path} does not have a file and its class. Fill it in, or remove it."
            )
        split = default_split if column.split is None else _parse_split(path, line, cells[column.split])
        label = sys.intern(tables.whole_number(cells[column.label]))
        entries[split].append((cells[column.file], label))
        if column.number is not None:
            labels_and_numbers.add((label, cells[column.number]))
    return _ImageList(path, entries, _class_numbers(path, labels_and_numbers))


def _parse_split(path: Path, line: int, cell: str) -> str:
    split = folders.SPLIT_NAMES.get(cell.lower())
    if split is None:
        raise BadInput(f"Line {line} of {path} has the split '{cell}'. Use train, val or test.")
    return split


def _class_numbers(path: Path, labels_and_numbers: set[tuple[str, str]]) -> dict[str, int]:
    """Return each folded class name's number. Raises BadInput unless they map one to one."""
    numbers: dict[str, int] = {}
    names: dict[int, str] = {}
    for label, cell in sorted(labels_and_numbers):
        name = fold(label)
        digits = tables.whole_number(cell)
        if is_number(digits):
            number = int(digits)
            if numbers.setdefault(name, number) == number and names.setdefault(number, name) == name:
                continue
        raise BadInput(
            f"The class names and numbers of {path} do not match one to one, as at '{label}' and '{cell}'. "
            "Correct that, or keep only one of the two columns."
        )
    return numbers


def _readers(source: Path, image_list: _ImageList, finder: ImageFinder) -> _Readers:
    return {split: partial(_read_split, source, image_list, finder, split) for split in image_list.entries}


def _read_split(source: Path, image_list: _ImageList, finder: ImageFinder, split: str) -> Dataset:
    labels = dict.fromkeys(label for _, label in image_list.entries[split])
    first_spellings: dict[str, str] = {}
    class_of_label = {label: first_spellings.setdefault(fold(label), label) for label in labels}
    class_of_image = _locate_images(image_list, finder, split, class_of_label)

    # A list's numeric labels are class numbers, whereas ImageFolder sorts numeric folders as text.
    is_numeric = all(map(is_number, first_spellings.values()))
    classes = sorted(first_spellings.values(), key=int if is_numeric else str)
    classes.sort(key=lambda name: image_list.class_numbers.get(fold(name), 0))
    index_of = {name: index for index, name in enumerate(classes)}
    targets = np.fromiter(map(index_of.__getitem__, class_of_image.values()), np.int64, len(class_of_image))
    return Dataset(str(source), split, list(class_of_image), targets, tuple(classes))


def _locate_images(
    image_list: _ImageList, finder: ImageFinder, split: str, class_of_label: dict[str, str]
) -> dict[str, str]:
    """Return the class of each image of the split, by its path."""
    path = image_list.path
    entries = image_list.entries[split]
    searched_split = _split_of(path) if split == ALL_SPLIT else split
    class_of_image: dict[str, str] = {}
    any_exists = False
    for name, label in entries:
        image = finder.find(name, searched_split)
        if image is None and image_list.fallback_split:
            image = finder.find(name, image_list.fallback_split)
        if image is None:
            image = finder.path_of_missing(name)
        else:
            any_exists = True
        earlier_class = class_of_image.setdefault(image, class_of_label[label])
        if earlier_class != class_of_label[label]:
            raise BadInput(f"{path} gives {name} two classes, '{earlier_class}' and '{label}'. Keep one.")

    first_name, _ = entries[0]
    elsewhere = None if any_exists else finder.find_anywhere(first_name)
    if elsewhere:
        raise BadInput(
            f"No image of {path} is at its listed path or in its split's folder, though '{first_name}' may "
            f"be {elsewhere}. If so, list each image with its path from {path.parent}."
        )
    return class_of_image


def _read_checked_folders(
    reader: Callable[[], Dataset], folder: Path, list_paths: list[Path], finder: ImageFinder
) -> Dataset:
    """Read class folders, and refuse them if a list beside them groups the images differently.

    The folders may be shards, such as 00/ and 01/, and only such a list shows it.
    """
    dataset = reader()
    if not dataset.classes:
        return dataset
    for path in list_paths:
        try:
            if _read_sample(path, finder) is None:
                continue
            image_list = _parse_list(path, finder, dataset.split)
        except NotAList:
            continue
        except BadInput as error:
            events.warn(f"Taking the folders in {folder} as the classes, and not {path.name}. {error}")
            continue
        conflict = _find_conflict(image_list, folder, dataset.split, finder)
        if conflict:
            raise BadInput(
                f"{path} and the folders in {folder} give different classes: {conflict}. To use the list, "
                "name it as --data. To use the folders, move the list elsewhere."
            )
    return dataset


def _find_conflict(image_list: _ImageList, folder: Path, split: str, finder: ImageFinder) -> str | None:
    """Describe the first disagreement between a list and the class folders, if there is one."""
    entries = [
        entry
        for listed_split, split_entries in image_list.entries.items()
        if split in (listed_split, ALL_SPLIT)
        for entry in split_entries
    ]
    folded = {label: fold(label) for label in {label for _, label in entries}}
    has_captions = len(folded) > _MAX_CLASSES_PER_IMAGE * len(entries)
    only_assigns_splits = set(folded.values()) <= set(folders.SPLIT_NAMES)
    if has_captions or only_assigns_splits:
        return None

    label_of_folder: dict[str, str] = {}
    folder_of_label: dict[str, str] = {}
    for class_folder, label in _class_folders_of(entries, folder, split, finder):
        earlier_label = label_of_folder.setdefault(class_folder, label)
        if folded[earlier_label] != folded[label]:
            return f"{class_folder} holds both '{earlier_label}' and '{label}'"
        earlier_folder = folder_of_label.setdefault(folded[label], class_folder)
        if earlier_folder != class_folder:
            return f"'{label}' is in both {earlier_folder} and {class_folder}"

    folder_names = {fold(name) for name in label_of_folder if not is_number(name)}
    for class_folder, label in label_of_folder.items():
        if folded[label] in folder_names and folded[label] != fold(class_folder):
            return f"{class_folder} holds '{label}'"
    return None


def _class_folders_of(
    entries: list[tuple[str, str]], folder: Path, split: str, finder: ImageFinder
) -> Iterator[tuple[str, str]]:
    """Yield the class folder and the listed label of each image that lies in a subfolder of `folder`."""
    prefix = f"{folder}{os.sep}"
    for name, label in entries:
        try:
            image = finder.find(name, split)
        except BadInput:  # a file name that several classes have shows nothing
            continue
        if image and image.startswith(prefix):
            class_folder, separator, _ = image.removeprefix(prefix).partition(os.sep)
            if separator:
                yield class_folder, label
