"""Images that a list labels: CSV, TSV, or lines of a file and a class, as in ImageNet's val.txt."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline import events, files, tables
from pipeline.data import folders
from pipeline.data.dataset import WHOLE, Data, Dataset
from pipeline.errors import BadInput
from pipeline.images import SUFFIXES as IMAGE_SUFFIXES
from pipeline.images import is_image_name, is_litter, walk_images
from pipeline.labels import fold, is_number

SUFFIXES = (".csv", ".tsv", ".txt")
_MOST_MB = 2000
_GLIMPSE_BYTES = 1 << 14
_MOST_TITLE_ROWS = 6
_MOST_LISTS = 20  # more are captions or boxes, a file for each image
_LABEL_HEADING = re.compile(
    r"(class|label|category|target|synset|wnid|species|breed|y)( ?(name|id|index|idx))?"
)
_FILE_AND_REST = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?\s+(.+)', re.IGNORECASE)


class _NotAList(BadInput):
    """The file is about something else."""


class _Columns(NamedTuple):
    file: int
    label: int
    split: int | None


def read(root: Path) -> Data | None:
    """A folder with lists in it. A split that has class folders keeps those."""
    paths = sorted(
        Path(each.path)
        for each in os.scandir(root)
        if each.name.lower().endswith(SUFFIXES) and not is_litter(each.name)
    )
    if not paths or len(paths) > _MOST_LISTS or folders.has_classes(root):
        return None
    finder, by_split = _Finder(root), defaultdict(list)
    in_folders = {
        split for split, folder in folders.named_splits(root).items() if folders.has_classes(folder)
    }
    for path in (path for path in paths if _split_of(path) not in in_folders and path.is_file()):
        if (not in_folders or _split_of(path) != WHOLE) and _is_a_list(path, finder):
            by_split[_split_of(path)].append(path)
    if len(by_split) > 1:
        by_split.pop(WHOLE, None)
    for several in (each for each in by_split.values() if len(each) > 1):
        raise BadInput(f"{' and '.join(map(str, several))} both list images. Name one as --data.")
    if not by_split:
        return None
    events.note(f"Taking the labels from {' and '.join(str(each[0]) for each in by_split.values())}.")
    readers = dict(whole.readers) if in_folders and (whole := folders.read(root)) else {}
    for split, (path,) in by_split.items():
        readers |= {
            name: each for name, each in _readers(root, path, finder, split).items() if name not in in_folders
        }
    return Data(str(root), readers)


def read_file(path: Path) -> Data:
    return Data(str(path), _readers(path, path, _Finder(path.parent), WHOLE))


def _split_of(path: Path) -> str:
    words = re.split(r"[^a-z]+", path.stem.lower())
    return next((folders.SPLIT_NAMES[word] for word in words if word in folders.SPLIT_NAMES), WHOLE)


class _Finder:
    """Where a listed image is: at its path, or else wherever under the root that path or name is."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, name: str, split: str) -> str | None:
        name = name.replace("\\", "/")
        direct = os.path.normpath(f"{self._root}/{name}" if not name.startswith("/") else name)
        if is_image_name(direct.rpartition(os.sep)[2]) and "\0" not in name and os.path.isfile(direct):  # noqa: PTH113 (for a million files)
            return direct
        parts = _plain(name).split("/")
        found = self._by_name.get(parts[-1], [])
        for length in range(2, len(parts) + 1):
            ending = "/" + "/".join(parts[-length:-1]) + "/"
            found = [
                path for path in found if f"{_plain(path).rpartition('/')[0]}/".endswith(ending)
            ] or found
        if len(found) > 1:
            found = [path for path in found if split in self._splits_above(path)] or found
        if len(found) > 1:
            raise BadInput(f"The listed '{name}' could be {found[0]} or {found[1]}. List it with its folder.")
        return next(iter(found), None)

    def missing(self, name: str) -> str:
        """A path for it all the same, so that it is named or skipped as any unreadable file is."""
        return str(self._root / name.replace("\\", "/").replace("\0", ""))

    def _splits_above(self, path: str) -> Iterator[str | None]:
        return map(folders.SPLIT_NAMES.get, _plain(os.path.relpath(path, self._root)).split("/")[:-1])

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """With and without the suffix, since contests list bare ids."""
        found = defaultdict(list)
        for path in walk_images(self._root):
            name = _plain(path.rpartition(os.sep)[2])
            found[name].append(path)
            found[name.rpartition(".")[0]].append(path)
        return found


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")


def _is_a_list(path: Path, finder: _Finder) -> bool:
    with path.open("rb") as file:
        start = file.read(_GLIMPSE_BYTES)
    try:
        text = start.decode(files.encoding_of(start), errors="ignore")
        _columns(path, list(islice(_rows(path, text), _MOST_TITLE_ROWS + 1)), finder, _split_of(path))
    except _NotAList:
        return False
    return True


def _rows(path: Path, text: str) -> Iterator[tables.Row]:
    for number, cells in tables.rows(path, text, "\t;,|"):
        if len(cells) == 1:
            found = _FILE_AND_REST.fullmatch(cells[0])
            cells = list(found.groups()) if found else cells[0].split(maxsplit=1)
        yield number, cells


def _columns(path: Path, first: list[tables.Row], finder: _Finder, split: str) -> tuple[int, _Columns]:
    """How many rows come before the images, and what is where."""
    for titles, (_, cells) in enumerate(first):
        named = [place for place, cell in enumerate(cells) if cell.lower().endswith(IMAGE_SUFFIXES)]
        named = named or [
            place for place, cell in enumerate(cells) if len(cells) > 1 and cell and finder.find(cell, split)
        ]
        if not named:
            continue
        heading = [fold(cell) for cell in first[titles - 1][1]] if titles else []
        heading = heading if len(heading) >= len(cells) else []
        file = next((place for place in named if not heading or heading[place]), named[0])
        split_column = next(
            (at for at, word in enumerate(heading) if word in ("split", "set", "subset")), None
        )
        # pandas writes its row numbers under an empty heading.
        others = [
            at
            for at, cell in enumerate(cells)
            if at not in (file, split_column) and (heading[at] if heading else cell)
        ]
        labels = [at for at in others if heading and _LABEL_HEADING.fullmatch(heading[at])]
        labels = (
            sorted(labels, key=lambda at: is_number(cells[at]))[:1] or others
        )  # a name says more than a number
        if len(labels) == 1:
            return titles, _Columns(file, labels[0], split_column)
        if not labels or "probability 1" in heading:  # as `pipe predict` saves
            raise _NotAList(f"{path} lists images, but no labels. Put each one's class beside it.")
        raise BadInput(
            f"Cannot tell which column of {path} has the class. Give that one the heading 'label'."
        )
    raise _NotAList(
        f"{path} does not start with images that are in {path.parent}. Give each line a file and its class."
    )


def _readers(source: Path, path: Path, finder: _Finder, split: str) -> dict[str, functools.partial[Dataset]]:
    rows = _rows(path, files.read_text(path, _MOST_MB))
    first = list(islice(rows, _MOST_TITLE_ROWS + 1))
    titles, columns = _columns(path, first, finder, _split_of(path))
    listed: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for number, cells in chain(first[titles:], rows):
        if len(cells) <= max(each or 0 for each in columns) or not (
            cells[columns.file] and cells[columns.label]
        ):
            raise BadInput(
                f"Line {number} of {path} does not have a file and its class. Fill it in, or remove it."
            )
        own = split if columns.split is None else folders.SPLIT_NAMES.get(cells[columns.split].lower())
        if own is None:
            raise BadInput(
                f"Line {number} of {path} has the split '{cells[columns.split or 0]}'. Use train, val or "
                "test."
            )
        listed[own].append((cells[columns.file], tables.whole_number(cells[columns.label])))
    return {
        name: functools.partial(_dataset, source, path, finder, name, pairs) for name, pairs in listed.items()
    }


def _dataset(source: Path, path: Path, finder: _Finder, split: str, pairs: list[tuple[str, str]]) -> Dataset:
    spellings: dict[str, str] = {}
    name_of = {
        label: spellings.setdefault(fold(label), label)
        for label in dict.fromkeys(label for _, label in pairs)
    }
    labels: dict[str, str] = {}
    hint = _split_of(path) if split == WHOLE else split
    for name, label in pairs:
        image = finder.find(name, hint) or finder.missing(name)
        if labels.setdefault(image, name_of[label]) != name_of[label]:
            raise BadInput(f"{path} gives {name} two classes, '{labels[image]}' and '{label}'. Keep one.")
    # Unlike folders, which ImageFolder sorts as text, a list's numbers are class numbers.
    classes = sorted(spellings.values(), key=int if all(map(is_number, spellings.values())) else str)
    places = {name: place for place, name in enumerate(classes)}
    targets = np.fromiter(map(places.__getitem__, labels.values()), np.int64, len(labels))
    return Dataset(str(source), split, list(labels), targets, tuple(classes))
