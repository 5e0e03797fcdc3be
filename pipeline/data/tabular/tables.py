"""Rows of text, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pipeline.errors import BadInput

Row = tuple[int, list[str]]
"""A line's number, and its cells without the empty ones at its end."""

_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|$)")
_SAMPLE = 50
_NONE = "\x1f"  # a delimiter that no text has


def rows(path: Path, text: str, delimiters: str) -> Iterator[Row]:
    """Those that are not blank. Of `delimiters`, the first that the most lines have divides them."""
    sample = [line for line in islice(_lines(text), 4 * _SAMPLE) if line.strip()][:_SAMPLE]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in sample]
    having = {each: sum(each in line for line in unquoted) for each in delimiters}
    usual = (each for each in delimiters if having[each] == max(having.values()) >= len(sample) / 2)
    is_stated = bool(sample) and re.fullmatch(r"sep=[,;\t|]", sample[0]) is not None  # Excel's way
    reader = csv.reader(
        _lines(text), delimiter=sample[0][-1] if is_stated else next(usual, _NONE), skipinitialspace=True
    )
    try:
        for number, cells in islice(enumerate(reader, start=1), is_stated, None):
            if reader.line_num > number:  # or it would swallow the lines after it
                raise BadInput(f"A quote in line {number} of {path} is not closed in that line. Close it.")
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if any(cell.strip(",;") for cell in cells):
                yield number, cells
    except csv.Error as error:
        raise BadInput(
            f"Line {reader.line_num} of {path} cannot be read ({error}). Check its quotes."
        ) from error


def whole_number(cell: str) -> str:
    """pandas and spreadsheets write 3 as 3.0 or 3,00."""
    return found[1] if (found := re.fullmatch(r"([0-9]+)[.,]0{1,2}", cell)) else cell


def _lines(text: str) -> Iterator[str]:
    return (found[1] for found in _LINE.finditer(text))
