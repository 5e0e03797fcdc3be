"""Parses a table of images into each split's files, labels and groups."""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from pipeline import events, files
from pipeline.archives import tree
from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.dataset import ALL_SPLIT
from pipeline.data.labels import fold, is_number
from pipeline.data.readers import folders
from pipeline.data.tabular import columns, label_studio, list_rows, multi_label, tables
from pipeline.data.tabular.columns import Columns
from pipeline.data.tabular.finder import ImageFinder
from pipeline.data.tabular.headings import IMAGE_LIST
from pipeline.data.tabular.list_sample import SAMPLE_ROWS, ListSample, NotAList, parse_sample
from pipeline.errors import BadInput

MAX_MB = 2000
_SAMPLE_BYTES = 1 << 16
_NO_GROUP = frozenset(("", "-", "?", "-1", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"))
_ROBOFLOW_UNLABELLED = "Unlabeled"


class Entry(NamedTuple):
    file: str
    label: str
    group: str = ""


class ImageList(NamedTuple):
    path: Path
    entries: dict[str, list[Entry]]
    """By split."""
    finder: ImageFinder
    class_numbers: dict[str, int]
    """By folded class name, if the list puts its classes in an order."""
    guessed_group_heading: str | None = None
    fallback_split: str | None = None
    """Another split whose folder is searched too, since this list was held out from its images."""
    is_inside_split: bool = False
    """Whether the list lies in the folder of its split."""

    def all_entries(self) -> list[Entry]:
        return list(chain.from_iterable(self.entries.values()))

    def file_names(self) -> set[str]:
        return {entry.file for entry in self.all_entries()}


def split_of(path: Path) -> str:
    """Return the split that a list's file name gives, as in train.csv or valLabels.txt."""
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem):
        stem = re.sub(r"(labels?|list|set|data)$", "", word.lower())
        if stem in folders.SPLIT_NAMES:
            return folders.SPLIT_NAMES[stem]
    return ALL_SPLIT


def read_sample(path: Path, finder: ImageFinder, choice: ColumnChoice) -> ListSample | None:
    """Parse the start of a file. Returns None if it does not list images."""
    with tree.open_file(path) as file:
        start = file.read(_SAMPLE_BYTES)
    text = start.decode(files.encoding_of(start), errors="ignore")
    if path.suffix.lower() == ".json":  # a folder's other JSON files are configs, boxes and the like
        if not label_studio.JSON_EXPORT.match(text):
            return None
        text = tree.read_text(path, MAX_MB)
    elif len(start) == _SAMPLE_BYTES:  # the last line may be cut off
        text = text.rpartition("\n")[0] or text
    if not list_rows.is_json(path):
        # A README may leave a quote open. If this is a list, the full parse reports the quote.
        text = "\n".join(line.replace('"', "") if line.count('"') % 2 else line for line in text.splitlines())
    try:
        rows = list(islice(list_rows.rows(path, text, has_named_columns=bool(choice)), SAMPLE_ROWS))
    except BadInput as error:
        if not list_rows.is_json(path):
            raise
        events.warn(f"Ignoring {path.name}. {error}")
        return None
    try:
        return parse_sample(path, [cells for _, cells in rows], finder.find_anywhere, choice)
    except NotAList:
        return None


def parse(
    path: Path, finder: ImageFinder, choice: ColumnChoice, default_split: str, *, needs_labels: bool = True
) -> ImageList:
    rows = list_rows.rows(path, tree.read_text(path, MAX_MB), has_named_columns=bool(choice))
    first_rows = list(islice(rows, SAMPLE_ROWS))
    sample = parse_sample(path, [cells for _, cells in first_rows], finder.find_anywhere, choice)
    if label_studio.is_export(sample.heading):  # its first tasks may all be unlabelled
        first_rows += rows
        sample = sample._replace(rows=[cells for _, cells in first_rows[sample.title_rows :]])
    column = columns.columns_of(sample, choice, needs_labels=needs_labels)
    if sample.heading and not choice and not IMAGE_LIST.count_known(sample.written_heading):
        events.note(f"Taking '{', '.join(sample.written_heading)}' in {path} as a heading.")
    return from_rows(
        sample,
        column,
        chain(first_rows[sample.title_rows :], rows),
        finder,
        choice,
        default_split,
        needs_labels=needs_labels,
        may_be_unlabelled=label_studio.is_export(sample.heading),
    )


def from_rows(
    sample: ListSample,
    column: Columns,
    rows: Iterable[tables.NumberedRow],
    finder: ImageFinder,
    choice: ColumnChoice,
    default_split: str,
    *,
    needs_labels: bool = True,
    may_be_unlabelled: bool,
) -> ImageList:
    path = sample.path
    label_of = _label_reader(sample, column, may_be_unlabelled)
    width = len(sample.every_column)
    entries = defaultdict(list)
    labels_and_numbers = set()
    unlabelled_files = []
    surplus_cells = {}
    for line, written_cells in rows:
        cells = written_cells + [""] * (width - len(written_cells))
        if not cells[column.file]:
            raise _incomplete(path, line)
        label = label_of(line, cells)
        if label is None:
            unlabelled_files.append(cells[column.file])
            continue
        if any(cells[width:]):
            surplus_cells[line] = cells[width:]
        split = default_split if column.split is None else _parse_split(path, line, cells[column.split])
        group = "" if column.group is None else _parse_group(cells[column.group])
        entries[split].append(Entry(cells[column.file], label, group))
        if column.number is not None:
            labels_and_numbers.add((label, cells[column.number]))
    if not entries:
        raise NotAList(f"No image of {path} is labelled yet. Label some, and export it again.")
    if unlabelled_files:
        events.warn(
            f"Left out {len(unlabelled_files):,} image(s) of {path} that are not labelled yet, such as "
            f"{unlabelled_files[0]}."
        )

    if needs_labels:
        labels = dict.fromkeys(entry.label for entry in chain.from_iterable(entries.values()))
        multi_label.require_single_labels(path, labels)
        multi_label.require_no_surplus_tags(path, surplus_cells, labels)

    class_numbers = _class_numbers(path, labels_and_numbers)
    if len(column.labels) > 1:
        class_numbers = {fold(sample.written_heading[index]): index for index in column.labels}
    guessed_group = None if choice.group_column else column.group
    guessed_heading = None if guessed_group is None else sample.written_heading[guessed_group]
    return ImageList(path, entries, finder, class_numbers, guessed_heading)


def _label_reader(
    sample: ListSample, column: Columns, may_be_unlabelled: bool
) -> Callable[[int, list[str]], str | None]:
    """Return the function that gives a row's label, or None where a labelling tool has none yet."""
    if not column.labels:
        return lambda _line, _cells: ""
    if len(column.labels) > 1:
        if not sample.heading:
            raise ColumnError(f"One-hot columns need the class names as headings. Add them to {sample.path}.")
        return functools.partial(_one_hot_label, sample, column.labels)
    tags_in = functools.cache(multi_label.tags_in)

    def label_of(line: int, cells: list[str]) -> str | None:
        tags = tags_in(cells[column.labels[0]])
        if len(tags) > 1:
            raise _several_labels(sample.path, line, tags)
        if tags and tags[0].startswith(('{"', "{'")):
            raise ColumnError(
                f"Line {line} of {sample.path} has an object where its class should be. Name a column of "
                f"class names with --label-column. {sample.describe_columns()}"
            )
        if not any(tags) and not may_be_unlabelled:
            raise _incomplete(sample.path, line)
        return sys.intern(tables.whole_number(tags[0])) if any(tags) else None

    return label_of


def _one_hot_label(sample: ListSample, label_columns: list[int], line: int, cells: list[str]) -> str | None:
    path = sample.path
    classes = []
    for column in label_columns:
        name = sample.written_heading[column]
        bit = columns.bit_of(cells[column])
        if bit is None:
            raise ColumnError(
                f"Line {line} of {path} has '{cells[column]}' under '{name}', where a one-hot column has 0 "
                "or 1. Correct it, or name the column of classes with --label-column."
            )
        if bit:
            classes.append(name)
    if len(classes) > 1:
        raise _several_labels(path, line, classes)
    if path.name == "_classes.csv" and classes in ([], [_ROBOFLOW_UNLABELLED]):
        return None
    if not classes:
        raise ColumnError(
            f"Line {line} of {path} has no 1 in its one-hot columns. Give it a class or remove it, or name "
            "one column with --label-column."
        )
    return classes[0]


def _several_labels(path: Path, line: int, tags: list[str]) -> ColumnError:
    return ColumnError(
        f"Line {line} of {path} gives an image {len(tags)} labels, such as '{tags[0]}' and '{tags[1]}'. "
        f"{multi_label.CANNOT_TRAIN} Keep one label for each image, or name a column that has only one with "
        "--label-column."
    )


def _incomplete(path: Path, line: int) -> BadInput:
    return BadInput(f"Line {line} of {path} does not have a file and its class. Fill it in, or remove it.")


def _parse_group(cell: str) -> str:
    return "" if cell.lower() in _NO_GROUP else sys.intern(tables.whole_number(cell))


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
