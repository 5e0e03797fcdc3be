"""Works out from the first rows of an image list where its content starts and which column has images."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.labels import is_number
from pipeline.data.tabular import headings, label_studio
from pipeline.data.tabular.headings import IMAGE_LIST, find_columns
from pipeline.errors import BadInput
from pipeline.images.reading import SUFFIXES

SAMPLE_ROWS = 200
_MAX_SHOWN_COLUMNS = 12

_Rows = list[list[str]]


class NotAList(BadInput):
    """The file is not a list of images and their labels."""


class NoSuchColumn(ColumnError):
    """The table lacks a column that the user named."""


class ListSample(NamedTuple):
    """The start of an image list."""

    path: Path
    title_rows: int
    """How many rows come before the images, the heading included."""
    written_heading: list[str]
    """The column headings as the file has them. Empty if there are none."""
    rows: _Rows
    """The first rows after the titles."""
    file_column: int = 0

    @property
    def heading(self) -> list[str]:
        """The normalized column headings."""
        return IMAGE_LIST.words(self.written_heading)

    @property
    def every_column(self) -> range:
        return range(len(self.written_heading) or max(map(len, self.rows)))

    @property
    def has_label_heading(self) -> bool:
        return any(headings.matches(word, headings.LABEL) for word in self.heading)

    def values(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for cells in self.rows]

    def without_duplicates(self, columns: list[int]) -> list[int]:
        """Keep one of each set of columns that have the same values."""
        return list({tuple(self.values(column)): column for column in columns}.values())

    def columns_called(self, name: str) -> list[int]:
        """Return the columns with this number, or else this exact heading, or else a like one."""
        if is_number(name) and int(name) - 1 in self.every_column:
            return [int(name) - 1]
        exact = [column for column, cell in enumerate(self.written_heading) if cell == name]
        (word,) = IMAGE_LIST.words([name])
        return exact or [column for column, cell in enumerate(self.heading) if cell == word]

    def named_column(self, flag: str, name: str) -> int:
        columns = self.columns_called(name)
        if not columns:
            raise NoSuchColumn(f"{self.path} has no column '{name}' for {flag}. {self.describe_columns()}")
        if len(columns) > 1:
            raise ColumnError(
                f"{self.path} has several columns '{name}'. Give {flag} a number. {self.describe_columns()}"
            )
        return columns[0]

    def describe_columns(self) -> str:
        cells = self.written_heading or self.rows[0]
        shown = [f"{number} '{cell:.40}'" for number, cell in enumerate(cells[:_MAX_SHOWN_COLUMNS], start=1)]
        more = f" and {len(cells) - len(shown):,} more" if len(cells) > len(shown) else ""
        lead = "Its columns are" if self.written_heading else "It has no headings, and its columns start with"
        return f"{lead} {', '.join(shown)}{more}."


def parse_sample(
    path: Path, rows: _Rows, find_anywhere: Callable[[str], str | None], choice: ColumnChoice
) -> ListSample:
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
    sample = ListSample(path, title_rows, rows[title_rows - 1] if has_heading else [], rows[title_rows:])
    if choice.image_column:
        column = sample.named_column("--image-column", choice.image_column)
        if not any(cell and (_has_suffix(cell) or find_anywhere(cell)) for cell in sample.values(column)):
            raise ColumnError(
                f"Column '{choice.image_column}' of {path} names no image in {path.parent}. Give "
                f"--image-column another. {sample.describe_columns()}"
            )
        return sample._replace(file_column=column)

    others = (choice.label_column, choice.group_column)
    taken = [column for name in others if name for column in sample.columns_called(name)]
    candidates = [column for column in sample.every_column if any(map(is_image, sample.values(column)))]
    candidates = [column for column in candidates if column not in taken] or candidates
    file_columns = _file_columns(candidates, sample, has_suffixes=has_suffixes)
    if not file_columns:
        raise not_a_list
    if len(file_columns) > 1:
        raise ColumnError(
            f"Cannot tell which column of {path} has the image. Name it with --image-column. "
            f"{sample.describe_columns()}"
        )
    return sample._replace(file_column=file_columns[0])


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


def _file_columns(candidates: list[int], sample: ListSample, *, has_suffixes: bool) -> list[int]:
    """Narrow down the columns that name images. Beside 0.jpg and 1.jpg, row and class numbers do too."""
    if sample.heading:
        candidates = _narrow_by_heading(candidates, sample.heading, has_suffixes=has_suffixes)
    if has_suffixes:  # of a path and a name, or of an image and its mask, take the first that is no URL
        return sorted(candidates, key=lambda column: "://" in "".join(sample.values(column)))[:1]
    unique = [column for column in candidates if len(set(sample.values(column))) == len(sample.rows)]
    return sample.without_duplicates(unique or candidates)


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


def _has_suffix(cell: str) -> bool:
    path = label_studio.path_of_url(cell) if "://" in cell else cell
    return path.lower().endswith(SUFFIXES)
