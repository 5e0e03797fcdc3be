"""Reads each row of an image list: its file, its labels, its split and its group."""

import ast
import functools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline import events
from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.readers import folders
from pipeline.data.tabular import columns, headings, tables
from pipeline.data.tabular.columns import Columns
from pipeline.data.tabular.list_sample import ListSample, NotAList
from pipeline.errors import BadInput

_NO_GROUP = frozenset(("", "-", "?", "-1", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"))
ROBOFLOW_UNLABELLED = "Unlabeled"
_BRACKETED = re.compile(r'\[(.*)\]|\{"choices": ?\[(.*)\]\}|[({](\s*[\'"].*)[)}]')


class LabelledRow(NamedTuple):
    line: int
    file: str
    labels: Sequence[str]
    split: str
    group: str
    number: str
    surplus: Sequence[str]
    """The cells after the last column."""


def parse(
    sample: ListSample,
    column: Columns,
    rows: Iterable[tables.NumberedRow],
    choice: ColumnChoice,
    default_split: str,
    *,
    may_be_unlabelled: bool,
) -> list[LabelledRow]:
    """Return the rows, without those that a labelling tool has no label for yet."""
    path = sample.path
    labels_of = _label_reader(sample, column, choice)
    width = len(sample.every_column)
    is_roboflows = path.name == "_classes.csv" and len(column.labels) > 1
    parsed = []
    unlabelled_files = []
    for line, written_cells in rows:
        cells = written_cells + [""] * (width - len(written_cells))
        if not cells[column.file]:
            raise _incomplete(path, line)
        labels = labels_of(line, cells)
        is_blank = may_be_unlabelled and len(column.labels) == 1 and not cells[column.labels[0]]
        if is_blank or (is_roboflows and _is_roboflows_unlabelled(labels, choice)):
            unlabelled_files.append(cells[column.file])
            continue
        split = default_split if column.split is None else _parse_split(path, line, cells[column.split])
        group = "" if column.group is None else _parse_group(cells[column.group])
        number = "" if column.number is None else cells[column.number]
        parsed.append(
            LabelledRow(line, cells[column.file], labels, split, group, number, tuple(cells[width:]))
        )
    if not parsed:
        raise NotAList(f"No image of {path} is labelled yet. Label some, and export it again.")
    if unlabelled_files:
        events.warn(
            f"Left out {len(unlabelled_files):,} image(s) of {path} that are not labelled yet, such as "
            f"{unlabelled_files[0]}."
        )
    return parsed


def _is_roboflows_unlabelled(labels: Sequence[str], choice: ColumnChoice) -> bool:
    return list(labels) == [ROBOFLOW_UNLABELLED] or not (labels or choice.multi_label)


def has_bit_columns(sample: ListSample, column: Columns, choice: ColumnChoice) -> bool:
    """Whether each label column is one class's, with a 0 or a 1 for each image, and does not hold names."""
    cells = filter(None, (cell for index in column.labels for cell in sample.values(index)))
    are_bits = [columns.bit_of(cell) is not None for cell in cells]
    if len(column.labels) > 1:
        return any(are_bits) if sample.heading else all(are_bits)
    if not (choice.multi_label and column.labels and sample.heading):
        return False
    if len(choice.known_tags) > 1 and set(sample.values(column.labels[0])) <= set(choice.known_tags):
        return sample.written_heading[column.labels[0]] in choice.known_tags  # or else they are tag numbers
    return all(are_bits) and not headings.matches(sample.heading[column.labels[0]], headings.LABEL)


def _label_reader(
    sample: ListSample, column: Columns, choice: ColumnChoice
) -> Callable[[int, list[str]], Sequence[str]]:
    """Return the function that gives a row's labels."""
    if has_bit_columns(sample, column, choice):
        return functools.partial(_columns_with_ones, sample, column.labels)

    are_vectors = len(column.labels) == 1 and _are_bit_vectors(sample.values(column.labels[0]), choice)

    @functools.cache
    def labels_in(cell: str) -> tuple[str, ...]:
        items = list(map(tables.whole_number, filter(None, _items_in(cell))))
        if are_vectors:
            return tuple(str(index) for index, item in enumerate(items) if item != "0")
        return tuple(dict.fromkeys(items))

    def labels_of(line: int, cells: list[str]) -> Sequence[str]:
        labels = tuple(label for index in column.labels for label in labels_in(cells[index]))
        if any(label.startswith(('{"', "{'")) for label in labels):
            raise ColumnError(
                f"Line {line} of {sample.path} has an object where its class should be. Name a column of "
                f"class names with --label-column. {sample.describe_columns()}"
            )
        return labels

    return labels_of


def _are_bit_vectors(cells: list[str], choice: ColumnChoice) -> bool:
    """Whether every cell is a list such as [1, 0, 0, 1], with a place for each class."""
    vectors = [list(map(tables.whole_number, _items_in(cell))) for cell in cells if cell]
    lengths = set(map(len, vectors))
    has_only_bits = all(set(vector) <= {"0", "1"} for vector in vectors)
    are_first_two_tags = len(choice.known_tags) > 2 and all(vector == ["0", "1"] for vector in vectors)
    return has_only_bits and len(lengths) == 1 and min(lengths) > 1 and not are_first_two_tags


def _columns_with_ones(
    sample: ListSample, label_columns: list[int], line: int, cells: list[str]
) -> list[str]:
    classes = []
    for column in label_columns:
        name = sample.written_heading[column]
        bit = columns.bit_of(cells[column])
        if bit is None:
            raise ColumnError(
                f"Line {line} of {sample.path} has '{cells[column]}' under '{name}', where a one-hot column "
                "has 0 or 1. Correct it, or name the column of classes with --label-column."
            )
        if bit:
            classes.append(name)
    return classes


def require_one_label(sample: ListSample, column: Columns, row: LabelledRow) -> None:
    place = f"Line {row.line} of {sample.path}"
    if len(row.labels) > 1:
        raise ColumnError(
            f"{place} gives an image {len(row.labels)} labels, such as '{row.labels[0]}' and "
            f"'{row.labels[1]}'. Keep one, or name the list as --data with --multi-label."
        )
    if not row.labels and len(column.labels) > 1:
        raise ColumnError(
            f"{place} has no 1 in its one-hot columns. Give it a class or remove it, or name one column with "
            f"--label-column. If an image may have no tag, add --multi-label."
        )
    if not row.labels:
        raise ColumnError(
            f"{_incomplete(sample.path, row.line)} If an image may have no tag, add --multi-label."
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


def _items_in(cell: str) -> list[str]:
    """Return the items of a cell that is written as a list, such as ['a', 'b']. Any other cell is one tag."""
    match = _BRACKETED.fullmatch(cell)
    if not match:
        return [cell] if cell else []
    inside = next(group for group in match.groups() if group is not None)
    if "]" in inside and not inside.startswith(("'", '"')):  # a name such as "[a] or [b]"
        return [cell]
    inside = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", inside)  # as NumPy 2 prints a list of its scalars
    if re.fullmatch(r"[\d.\s]+", inside):
        return [number.rstrip(".") for number in inside.split()]
    try:
        items = ast.literal_eval("[" + re.sub(r"'\s+'", "', '", inside) + "]")  # NumPy prints no commas
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        items = re.split(r"[,;|]", inside) if "," in inside else [cell]
    return [str(item).strip() for item in items]
