"""Splits delimited text into rows, as people and spreadsheets save it."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pipeline.errors import BadInput

NumberedRow = tuple[int, list[str]]
"""A line number, and that line's cells without the trailing empty ones."""

_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|$)")
_EXCEL_SEPARATOR_LINE = re.compile(r"sep=[,;\t|]")
_SAMPLE_LINES = 50
_NO_DELIMITER = "\x1f"  # a character that text does not contain


def rows(path: Path, text: str, delimiters: str) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank, split by whichever of `delimiters` the file uses."""
    sample = [line for line in islice(_lines(text), 4 * _SAMPLE_LINES) if line.strip()][:_SAMPLE_LINES]
    if sample and _EXCEL_SEPARATOR_LINE.fullmatch(sample[0]):
        delimiter = sample[0][-1]
        lines_to_skip = 1
    else:
        delimiter = _detect_delimiter(sample, delimiters)
        lines_to_skip = 0
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for number, raw_cells in islice(enumerate(reader, start=1), lines_to_skip, None):
            if reader.line_num > number:  # an open quote would swallow the lines after it
                raise BadInput(f"A quote in line {number} of {path} is not closed in that line. Close it.")
            cells = [cell.strip() for cell in raw_cells]
            while cells and not cells[-1]:
                cells.pop()
            if any(cell.strip(",;") for cell in cells):
                yield number, cells
    except csv.Error as error:
        raise BadInput(
            f"Line {reader.line_num} of {path} cannot be read ({error}). Check its quotes."
        ) from error


def whole_number(cell: str) -> str:
    """Drop a fraction of zero, since pandas and spreadsheets write 3 as 3.0 or 3,00."""
    match = re.fullmatch(r"([0-9]+)[.,]0{1,2}", cell)
    return match[1] if match else cell


def _detect_delimiter(sample: list[str], delimiters: str) -> str:
    """Return the delimiter that the most lines have, if at least half do. The earlier one wins a tie."""
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in sample]
    line_counts = {delimiter: sum(delimiter in line for line in unquoted) for delimiter in delimiters}
    commonest = max(delimiters, key=line_counts.__getitem__)
    return commonest if line_counts[commonest] >= len(sample) / 2 else _NO_DELIMITER


def _lines(text: str) -> Iterator[str]:
    return (match[1] for match in _LINE.finditer(text))
