"""Works out from the first rows of an image list where its content starts, and what each column holds."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipeline.data.labels import fold, is_number
from pipeline.data.tabular import headings
from pipeline.data.tabular.headings import IMAGE_LIST, find_columns
from pipeline.data.tabular.tables import whole_number
from pipeline.errors import BadInput
from pipeline.images.reading import SUFFIXES

SAMPLE_ROWS = 200

_Rows = list[list[str]]


class NotAList(BadInput):
    """The file is not a list of images and their labels."""


class ListSample(NamedTuple):
    """The start of an image list."""

    path: Path
    title_rows: int
    """How many rows come before the images, the heading included."""
    heading: list[str]
    """The normalized column headings. Empty if there are none."""
    rows: _Rows
    """The first rows after the titles."""
    file_column: int

    @property
    def has_label_heading(self) -> bool:
        return any(headings.matches(word, headings.LABEL) for word in self.heading)


class Columns(NamedTuple):
    """The index of each column that is read."""

    file: int
    label: int
    number: int | None
    """The class number, where `label` is the class name."""
    split: int | None


def parse_sample(path: Path, rows: _Rows, find_anywhere: Callable[[str], str | None]) -> ListSample:
    """Find the titles and the image column. `find_anywhere` looks up an image by its name or bare id."""
    rows_with_suffix = sum(any(map(_has_suffix, cells)) for cells in rows)
    has_suffixes = rows_with_suffix > 0 and 2 * rows_with_suffix >= len(rows) - IMAGE_LIST.max_title_rows

    def is_image(cell: str) -> bool:
        return _has_suffix(cell) if has_suffixes else bool(cell and find_anywhere(cell))

    def has_image(cells: list[str]) -> bool:
        return (has_suffixes or len(cells) > 1) and any(map(is_image, cells))

    not_a_list = NotAList(
        f"{path} does not start with images that are in {path.parent}. Give each line a file and its class."
    )
    first_image_row = next((index for index, cells in enumerate(rows) if has_image(cells)), None)
    if first_image_row is None:
        raise not_a_list
    title_rows = _count_title_rows(rows, first_image_row, has_suffixes=has_suffixes)
    if title_rows > IMAGE_LIST.max_title_rows:
        raise not_a_list

    width = len(rows[first_image_row])
    has_heading = title_rows > 0 and len(rows[title_rows - 1]) >= width
    heading = IMAGE_LIST.words(rows[title_rows - 1]) if has_heading else []
    body = rows[title_rows:]
    candidates = [
        column for column in range(len(heading) or width) if any(map(is_image, _values(body, column)))
    ]
    file_columns = _file_columns(candidates, heading, body, has_suffixes=has_suffixes)
    if not file_columns:
        raise not_a_list
    if len(file_columns) > 1:
        raise BadInput(f"Cannot tell which column of {path} has the image. Give that one the heading 'file'.")
    return ListSample(path, title_rows, heading, body, file_columns[0])


def columns_of(sample: ListSample) -> Columns:
    """Find the label, class number and split columns. Raises NotAList if there are no labels."""
    path, _, heading, rows, file_column = sample
    every_column = range(len(heading or rows[0]))
    split_columns = find_columns(heading, every_column, headings.SPLIT)
    split_column = split_columns[0] if split_columns else None
    ignored = (file_column, split_column, *find_columns(heading, every_column, headings.ROW_NUMBER))
    candidates = [column for column in every_column if column not in ignored and any(_values(rows, column))]
    headed = find_columns(heading, candidates, headings.LABEL)

    labels_are_blank = (
        sample.has_label_heading and not headed and not headings.matches(heading[file_column], headings.LABEL)
    )
    is_saved_predictions = "probability 1" in heading  # as `pipe predict` writes it
    if not candidates or labels_are_blank or is_saved_predictions:
        raise NotAList(f"{path} lists images, but no labels. Put each image's class beside it.")

    if headed and _map_one_to_one(rows, headed):
        numbers = [column for column in headed if _is_numeric(rows, column)]
        names = [column for column in headed if column not in numbers]
        if names:
            return Columns(file_column, names[0], numbers[0] if numbers else None, split_column)
        headed = _drop_duplicates(rows, headed)
    label_columns = find_columns(heading, headed, "label") or headed or candidates
    if len(label_columns) > 1:
        raise BadInput(
            f"Cannot tell which column of {path} has the class. Give that one the heading 'label'."
        )
    return Columns(file_column, label_columns[0], None, split_column)


def _count_title_rows(rows: _Rows, first_image_row: int, *, has_suffixes: bool) -> int:
    for index in reversed(range(min(first_image_row, IMAGE_LIST.max_title_rows))):
        if len(rows[index]) >= len(rows[first_image_row]) and IMAGE_LIST.count_known(rows[index]):
            return index + 1
    if has_suffixes:
        return first_image_row

    # With bare ids, the rows before the first image that exists may be images that are missing.
    later_cells = {pair for cells in rows[first_image_row:] for pair in enumerate(cells)}

    def looks_like_content(cells: list[str]) -> bool:
        if len(cells) != len(rows[first_image_row]):
            return False
        return any(is_number(cell) or (column, cell) in later_cells for column, cell in enumerate(cells))

    start = first_image_row
    while start > 0 and looks_like_content(rows[start - 1]):
        start -= 1
    return start


def _file_columns(candidates: list[int], heading: list[str], rows: _Rows, *, has_suffixes: bool) -> list[int]:
    """Narrow down the columns that name images. Beside 0.jpg and 1.jpg, row and class numbers do too."""
    if heading:
        candidates = _narrow_by_heading(candidates, heading, has_suffixes=has_suffixes)
    if has_suffixes:  # of a path and a name, or of an image and its mask, take the first that is no URL
        return sorted(candidates, key=lambda column: "://" in "".join(_values(rows, column)))[:1]
    unique = [column for column in candidates if len(set(_values(rows, column))) == len(rows)]
    return _drop_duplicates(rows, unique or candidates)


def _narrow_by_heading(candidates: list[int], heading: list[str], *, has_suffixes: bool) -> list[int]:
    named = find_columns(heading, candidates, "file", headings.IMAGE, headings.IMAGE_ID)
    if named:
        return named
    not_labels = [column for column in candidates if not headings.matches(heading[column], headings.LABEL)]
    others = [column for column in not_labels if not headings.matches(heading[column], headings.ROW_NUMBER)]
    if others:
        return others
    has_image_heading = any(headings.matches(word, headings.IMAGE, headings.IMAGE_ID) for word in heading)
    return [] if has_image_heading and not has_suffixes else not_labels


def _drop_duplicates(rows: _Rows, columns: list[int]) -> list[int]:
    """Keep one of each set of columns that have the same values."""
    return list({tuple(_values(rows, column)): column for column in columns}.values())


def _map_one_to_one(rows: _Rows, columns: list[int]) -> bool:
    """Whether each of these columns determines the others, as a class's name and number do."""
    folded = [list(map(fold, _values(rows, column))) for column in columns]
    combinations = len(set(zip(*folded, strict=True)))
    return all(len(set(values)) == combinations for values in folded)


def _is_numeric(rows: _Rows, column: int) -> bool:
    return all(is_number(whole_number(cell)) for cell in _values(rows, column))


def _values(rows: _Rows, column: int) -> list[str]:
    return [cells[column] if column < len(cells) else "" for cells in rows]


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)
