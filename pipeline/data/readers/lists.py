"""Images that a list labels: CSV, TSV, or lines of a file and a class, as in ImageNet's val.txt."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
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
from pipeline.data.tabular.finder import Finder
from pipeline.errors import BadInput
from pipeline.images.reading import SUFFIXES as IMAGE_SUFFIXES
from pipeline.images.reading import is_hidden

SUFFIXES = (".csv", ".tsv", ".txt")
_MOST_MB = 2000
_GLIMPSE_BYTES = 1 << 16
_MOST_LISTS = 20  # more are captions or boxes, a file for each image
_MOST_CLASSES_AN_IMAGE = 0.9  # more are captions, or the table is one of classes
_ANSWERS = re.compile(r"submission|predictions?(?![a-z])", re.IGNORECASE)
_FILE_AND_REST = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?\s+(.+)', re.IGNORECASE)

_Readers = dict[str, Callable[[], Dataset]]


class _Listing(NamedTuple):
    path: Path
    pairs: dict[str, list[tuple[str, str]]]
    """For each split, its files with their classes."""
    numbers: dict[str, int]
    """By each class's folded name, where the list has both."""
    may_be_in: str | None = None
    """Another split's folder, from whose images this list was set aside."""


def read(root: Path) -> DatasetSplits | None:
    """A folder with lists in it. A split that has class folders keeps those, unless a list disagrees."""
    paths = sorted(
        Path(each.path)
        for each in os.scandir(root)
        if each.name.lower().endswith(SUFFIXES) and not is_hidden(each.name)
    )
    if not paths or len(paths) > _MOST_LISTS:
        return None
    paths = [path for path in paths if path.is_file() and not _ANSWERS.search(path.stem)]
    finder, places = Finder(root), {ALL_SPLIT: root} | folders.named_splits(root)
    in_folders = {split for split, folder in places.items() if folders.has_classes(folder)}
    readers: _Readers = {}
    if in_folders and (whole := folders.read(root)):
        for split, reader in whole.readers.items():
            rivals = [path for path in paths if split == ALL_SPLIT or _split_of(path) in (split, ALL_SPLIT)]
            readers[split] = partial(_undisputed, reader, places[split], rivals, finder)
        paths = [
            path
            for path in paths
            if ALL_SPLIT not in in_folders and _split_of(path) not in (ALL_SPLIT, *in_folders)
        ]
    if chosen := _list_for_each_split(paths, finder):
        events.note(f"Taking the labels from {' and '.join(map(str, chosen.values()))}.")
    listings = {split: _listing(path, finder, split) for split, path in chosen.items()}
    if {"train", "val"} <= listings.keys() and _names(listings["train"]).isdisjoint(_names(listings["val"])):
        listings["val"] = listings["val"]._replace(may_be_in="train")
    for listing in listings.values():
        readers |= {
            name: each for name, each in _readers(root, listing, finder).items() if name not in in_folders
        }
    return DatasetSplits(str(root), readers) if readers else None


def read_file(path: Path) -> DatasetSplits:
    if _ANSWERS.search(path.stem):
        events.warn(f"By its name, {path} has guesses or placeholders. They are taken as the true labels.")
    finder = Finder(path.parent)
    return DatasetSplits(str(path), _readers(path, _listing(path, finder, ALL_SPLIT), finder))


def _split_of(path: Path) -> str:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem)
    words = [re.sub(r"(labels?|list|set|data)$", "", word.lower()) for word in words]
    return next((folders.SPLIT_NAMES[word] for word in words if word in folders.SPLIT_NAMES), ALL_SPLIT)


def _list_for_each_split(paths: list[Path], finder: Finder) -> dict[str, Path]:
    by_split = defaultdict(list)
    found = [table for path in paths if (table := _glimpse(path, finder))]
    for table in found:
        with suppress(columns.NotAList):
            if not _lacks_the_label(table, found):
                columns.columns_of(table)
                by_split[_split_of(table.path)].append(table.path)
    if len(by_split) > 1:
        by_split.pop(ALL_SPLIT, None)
    for several in (each for each in by_split.values() if len(each) > 1):
        raise BadInput(f"{' and '.join(map(str, several))} both list images. Name one as --data.")
    return {split: path for split, (path,) in by_split.items()}


def _lacks_the_label(table: columns.Table, found: list[columns.Table]) -> bool:
    """A contest's test list has the training list's columns, all but that one."""
    if _split_of(table.path) not in ("val", "test") or not table.heading or columns.has_label_heading(table):
        return False
    for other in (each for each in found if each.heading):
        split = _split_of(other.path)
        if split == "train" or (split == ALL_SPLIT and columns.has_label_heading(other)):
            with suppress(columns.NotAList):
                if (word := other.heading[columns.columns_of(other).label]) not in table.heading:
                    events.note(f"Passing over {table.path}, which lacks the '{word}' of {other.path.name}.")
                    return True
    return False


def _glimpse(path: Path, finder: Finder) -> columns.Table | None:
    with path.open("rb") as file:
        start = file.read(_GLIMPSE_BYTES)
    text = start.decode(files.encoding_of(start), errors="ignore")
    text = text.rpartition("\n")[0] or text if len(start) == _GLIMPSE_BYTES else text
    # A README may leave a quote open. In a list, the reading proper says so.
    text = "\n".join(line.replace('"', "") if line.count('"') % 2 else line for line in text.splitlines())
    with suppress(columns.NotAList):
        rows = [cells for _, cells in islice(_rows(path, text), columns.SAMPLE_ROWS)]
        return columns.table_in(path, rows, finder.namesake)
    return None


def _rows(path: Path, text: str) -> Iterator[tables.Row]:
    for number, cells in tables.rows(path, text, "\t;,|"):
        if len(cells) == 1:
            found = _FILE_AND_REST.fullmatch(cells[0])
            cells = list(found.groups()) if found else cells[0].split(maxsplit=1)
        yield number, cells


def _listing(path: Path, finder: Finder, split: str) -> _Listing:
    rows = _rows(path, files.read_text(path, _MOST_MB))
    first = list(islice(rows, columns.SAMPLE_ROWS))
    table = columns.table_in(path, [cells for _, cells in first], finder.namesake)
    at, listing = columns.columns_of(table), _Listing(path, defaultdict(list), {})
    if table.heading and not columns.is_known_heading(table.heading):
        events.note(f"Taking '{', '.join(first[table.titles - 1][1])}' in {path} as a heading.")
    numbered, last = set(), max(each or 0 for each in at)
    for line, cells in chain(first[table.titles :], rows):
        if len(cells) <= last or not (cells[at.file] and cells[at.label]):
            raise BadInput(
                f"Line {line} of {path} does not have a file and its class. Fill it in, or remove it."
            )
        own = split if at.split is None else folders.SPLIT_NAMES.get(cells[at.split].lower())
        if own is None:
            raise BadInput(
                f"Line {line} of {path} has the split '{cells[at.split or 0]}'. Use train, val or test."
            )
        label = sys.intern(tables.whole_number(cells[at.label]))
        listing.pairs[own].append((cells[at.file], label))
        if at.number is not None:
            numbered.add((label, cells[at.number]))
    return listing._replace(numbers=_class_numbers(path, numbered))


def _class_numbers(path: Path, numbered: set[tuple[str, str]]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    names: dict[int, str] = {}
    for label, cell in sorted(numbered):
        name, number = fold(label), int(whole) if is_number(whole := tables.whole_number(cell)) else -1
        if number < 0 or (numbers.setdefault(name, number), names.setdefault(number, name)) != (number, name):
            raise BadInput(
                f"The class names and numbers of {path} do not pair off, as at '{label}' and '{cell}'. "
                "Correct that, or keep one of the two columns."
            )
    return numbers


def _names(listing: _Listing) -> set[str]:
    return {name for pairs in listing.pairs.values() for name, _ in pairs}


def _readers(source: Path, listing: _Listing, finder: Finder) -> _Readers:
    return {name: partial(_dataset, source, listing, finder, name) for name in listing.pairs}


def _dataset(source: Path, listing: _Listing, finder: Finder, split: str) -> Dataset:
    path, pairs = listing.path, listing.pairs[split]
    spellings: dict[str, str] = {}
    name_of = {
        label: spellings.setdefault(fold(label), label)
        for label in dict.fromkeys(label for _, label in pairs)
    }
    labels: dict[str, str] = {}
    hint, has_any = _split_of(path) if split == ALL_SPLIT else split, False
    for name, label in pairs:
        found = finder.find(name, hint) or (
            finder.find(name, listing.may_be_in) if listing.may_be_in else None
        )
        image, has_any = found or finder.missing(name), has_any or found is not None
        if labels.setdefault(image, name_of[label]) != name_of[label]:
            raise BadInput(f"{path} gives {name} two classes, '{labels[image]}' and '{label}'. Keep one.")
    if not has_any and (namesake := finder.namesake(pairs[0][0])):
        raise BadInput(
            f"No image of {path} is where that list or its split has it, though '{pairs[0][0]}' may be "
            f"{namesake}. If so, list each with its path from {path.parent}."
        )
    # Unlike folders, which ImageFolder sorts as text, a list's numbers are class numbers.
    classes = sorted(spellings.values(), key=int if all(map(is_number, spellings.values())) else str)
    classes.sort(key=lambda name: listing.numbers.get(fold(name), 0))
    places = {name: place for place, name in enumerate(classes)}
    targets = np.fromiter(map(places.__getitem__, labels.values()), np.int64, len(labels))
    return Dataset(str(source), split, list(labels), targets, tuple(classes))


def _undisputed(reader: Callable[[], Dataset], folder: Path, rivals: list[Path], finder: Finder) -> Dataset:
    """Folders may be shards, such as 00/ and 01/, and only a list beside them shows it."""
    images = reader()
    for path in rivals if images.classes else ():
        try:
            listing = _listing(path, finder, images.split) if _glimpse(path, finder) else None
        except columns.NotAList:
            continue
        except BadInput as error:
            events.warn(f"Taking the folders in {folder} as the classes, and not {path.name}. {error}")
            continue
        if listing and (dispute := _dispute(listing, folder, images.split, finder)):
            raise BadInput(
                f"{path} and the folders in {folder} give different classes: {dispute}. For the list's, "
                "name it as --data. For the folders', move the list elsewhere."
            )
    return images


def _dispute(listing: _Listing, folder: Path, split: str, finder: Finder) -> str | None:
    pairs = [pair for name, each in listing.pairs.items() if split in (name, ALL_SPLIT) for pair in each]
    labels = {label: fold(label) for label in {label for _, label in pairs}}
    if len(labels) > _MOST_CLASSES_AN_IMAGE * len(pairs) or set(labels.values()) <= set(folders.SPLIT_NAMES):
        return None
    label_in: dict[str, str] = {}
    folder_of: dict[str, str] = {}
    prefix = f"{folder}{os.sep}"
    for name, label in pairs:
        try:
            image = finder.find(name, split) or ""
        except BadInput:  # a name that several classes have says nothing
            continue
        inner, is_inside, _ = image.removeprefix(prefix).partition(os.sep)
        if not (image.startswith(prefix) and is_inside):
            continue
        if labels[other := label_in.setdefault(inner, label)] != labels[label]:
            return f"{inner} holds both '{other}' and '{label}'"
        if (other := folder_of.setdefault(labels[label], inner)) != inner:
            return f"'{label}' is in both {other} and {inner}"
    names = {fold(inner) for inner in label_in if not is_number(inner)}
    for inner, label in label_in.items():
        if labels[label] in names and labels[label] != fold(inner):
            return f"{inner} holds '{label}'"
    return None
