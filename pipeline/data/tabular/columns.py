"""What the first rows of a list show: where its images begin, and which column has what."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipeline.data.labels import fold, is_number
from pipeline.data.tabular.tables import whole_number
from pipeline.errors import BadInput
from pipeline.images.reading import SUFFIXES

SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 6
_LABEL = re.compile(
    r"(class|labels?|category|target|synset|wnid|species|breed|y)( ?(name|id|index|idx|number|num|no))?"
)
_FILE = re.compile(
    r"((file|image|img|photo|picture|path) ?)+(name|id|number|num|no)?|fname|(rel(ative)?|full) ?path"
)
_ID = re.compile(r"id( ?code)?|uu?id|name")
_ROW = re.compile(r"|#|row( ?(id|number|num|no))?|index|idx|no|unnamed: 0")  # pandas leaves it empty
_SPLIT = ("split", "set", "subset")

_Rows = list[list[str]]


class NotAList(BadInput):
    """The file is about something else."""


class Table(NamedTuple):
    path: Path
    titles: int
    """How many rows come before the images."""
    heading: list[str]
    rows: _Rows
    """The first of those with images."""
    file: int


class Columns(NamedTuple):
    file: int
    label: int
    number: int | None
    """The class's number, where `label` is its name."""
    split: int | None


def table_in(path: Path, rows: _Rows, namesake: Callable[[str], str | None]) -> Table:
    """`namesake` gives an image of that name, with or without a suffix, if there is one."""
    has_suffixes = 2 * sum(any(map(_has_suffix, cells)) for cells in rows) >= len(rows) - _MOST_TITLE_ROWS
    has_suffixes = has_suffixes and any(_has_suffix(cell) for cells in rows for cell in cells)

    def is_image(cell: str) -> bool:
        return _has_suffix(cell) if has_suffixes else bool(cell and namesake(cell))

    def has_image(cells: list[str]) -> bool:
        return (has_suffixes or len(cells) > 1) and any(map(is_image, cells))

    if (first := next((at for at, cells in enumerate(rows) if has_image(cells)), None)) is not None:
        titles = _count_titles(rows, first, has_suffixes=has_suffixes)
        heading = _words(rows[titles - 1]) if titles and len(rows[titles - 1]) >= len(rows[first]) else []
        body = rows[titles:]
        having = [at for at in range(len(heading or rows[first])) if any(map(is_image, _column(body, at)))]
        if titles <= _MOST_TITLE_ROWS and (files := _file_columns(having, heading, body, has_suffixes)):
            if len(files) > 1:
                raise BadInput(
                    f"Cannot tell which column of {path} has the image. Give that one the heading 'file'."
                )
            return Table(path, titles, heading, body, files[0])
    raise NotAList(
        f"{path} does not start with images that are in {path.parent}. Give each line a file and its class."
    )


def columns_of(table: Table) -> Columns:
    path, _, heading, rows, file = table
    split = next((at for at, word in enumerate(heading) if word in _SPLIT), None)
    others = [
        at
        for at in range(len(heading or rows[0]))
        if at not in (file, split)
        and any(_column(rows, at))
        and not (heading and _ROW.fullmatch(heading[at]))
    ]
    headed = [at for at in others if heading and _LABEL.fullmatch(heading[at])]
    is_blank = has_label_heading(table) and not headed and not _LABEL.fullmatch(heading[file])
    if not others or is_blank or "probability 1" in heading:  # as `pipe predict` saves
        raise NotAList(f"{path} lists images, but no labels. Put each one's class beside it.")
    if headed and _are_one_thing(rows, headed):
        numbers = [at for at in headed if all(is_number(whole_number(each)) for each in _column(rows, at))]
        if names := [at for at in headed if at not in numbers]:
            return Columns(file, names[0], next(iter(numbers), None), split)
        headed = _unlike(rows, headed)
    labels = [at for at in headed if heading[at] == "label"] or headed or others
    if len(labels) > 1:
        raise BadInput(
            f"Cannot tell which column of {path} has the class. Give that one the heading 'label'."
        )
    return Columns(file, labels[0], None, split)


def has_label_heading(table: Table) -> bool:
    return any(map(_LABEL.fullmatch, table.heading))


def is_known_heading(words: list[str]) -> bool:
    """A "y" alone may be a class."""
    return any(word != "y" and each.fullmatch(word) for word in words for each in (_FILE, _ID, _LABEL))


def _count_titles(rows: _Rows, first: int, *, has_suffixes: bool) -> int:
    """`first` has an image that exists. Those before it may be bare ids of images that do not."""
    for at in reversed(range(min(first, _MOST_TITLE_ROWS))):
        if len(rows[at]) >= len(rows[first]) and is_known_heading(_words(rows[at])):
            return at + 1
    later = {(at, cell) for cells in rows[first:] for at, cell in enumerate(cells)}
    while first and not has_suffixes and len(rows[first - 1]) == len(rows[first]):
        if not any(is_number(cell) or (at, cell) in later for at, cell in enumerate(rows[first - 1])):
            break
        first -= 1
    return first


def _file_columns(having: list[int], heading: list[str], rows: _Rows, has_suffixes: bool) -> list[int]:
    """Beside 0.jpg and 1.jpg, row numbers and class numbers look like images too."""
    if heading:
        is_named = any(_FILE.fullmatch(word) or _ID.fullmatch(word) for word in heading)
        unlabelled = [at for at in having if not _LABEL.fullmatch(heading[at])]
        having = (
            [at for at in having if heading[at] == "file"]
            or [at for at in having if _FILE.fullmatch(heading[at])]
            or [at for at in having if _ID.fullmatch(heading[at])]
            or [at for at in unlabelled if not _ROW.fullmatch(heading[at])]
            or ([] if is_named and not has_suffixes else unlabelled)
        )
    if has_suffixes:  # a path and a name, or an image and its mask
        return sorted(having, key=lambda at: "://" in "".join(_column(rows, at)))[:1]
    return _unlike(rows, [at for at in having if len(set(_column(rows, at))) == len(rows)] or having)


def _unlike(rows: _Rows, places: list[int]) -> list[int]:
    """One of each set of columns that are the same."""
    return list({tuple(_column(rows, at)): at for at in places}.values())


def _are_one_thing(rows: _Rows, places: list[int]) -> bool:
    """Whether each of these columns follows from any other."""
    columns = [list(map(fold, _column(rows, at))) for at in places]
    together = len(set(zip(*columns, strict=True)))
    return all(len(set(column)) == together for column in columns)


def _column(rows: _Rows, at: int) -> list[str]:
    return [cells[at] if at < len(cells) else "" for cells in rows]


def _words(cells: list[str]) -> list[str]:
    return [fold(cell.replace("-", " ")) for cell in cells]


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)
