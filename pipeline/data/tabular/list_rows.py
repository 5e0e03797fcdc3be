"""Splits an image list into rows of cells, whether it is delimited, separated by spaces, or JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pipeline.data.labels import is_number
from pipeline.data.tabular import label_studio, tables
from pipeline.data.tabular.headings import IMAGE_LIST
from pipeline.data.tabular.tables import NumberedRow
from pipeline.errors import BadInput
from pipeline.images.reading import SUFFIXES as IMAGE_SUFFIXES

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
_FILE_AND_REST = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?\s+(.+)', re.IGNORECASE)
_WIDE_GAP = re.compile(r"\s{2,}")
_ANY_GAP = re.compile(r"\s+")
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_JSON_LIST_START = re.compile(r"\s*\[")

_Record = tuple[int, dict[str, Any]]


def is_json(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES


def rows(path: Path, text: str, *, has_named_columns: bool) -> Iterator[NumberedRow]:
    if is_json(path):
        return _json_rows(list(_records(path, text)))
    delimited = tables.rows(path, text, "\t;,|")
    start = list(islice(delimited, 2 * IMAGE_LIST.max_title_rows + 1))
    numbered = chain(start, delimited)
    if 2 * sum(_is_split_inside_label(cells) for _, cells in start) > len(start):
        return _spaced_rows(tables.rows(path, text, "\t"), has_named_columns)
    if 2 * sum(len(cells) == 1 for _, cells in start) > len(start):
        return _spaced_rows(numbered, has_named_columns)
    return ((number, _file_and_rest(cells)) for number, cells in numbered)


def _is_split_inside_label(cells: list[str]) -> bool:
    """Whether a space follows the file, and the delimiter is the label's own, as in `1.jpg desert|sea`."""
    has_file_cell = any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells)
    return len(cells) > 1 and not has_file_cell and bool(_FILE_AND_REST.fullmatch(cells[0]))


def _file_and_rest(cells: list[str]) -> list[str]:
    """Split a line at the space after the file name, which may contain spaces too."""
    if len(cells) > 1:
        return cells
    match = _FILE_AND_REST.fullmatch(cells[0])
    return list(match.groups()) if match else cells[0].split(maxsplit=1)


def _spaced_rows(lines: Iterable[NumberedRow], has_named_columns: bool) -> Iterator[NumberedRow]:
    pairs = [(number, _file_and_rest(cells)) for number, cells in lines]
    body = [cells for _, cells in pairs if cells[0].lower().endswith(IMAGE_SUFFIXES)]
    body = body or [cells for _, cells in pairs[1:]]
    gap = _gap_between_columns({cells[1] for cells in body if len(cells) == 2}, has_named_columns)
    for number, cells in pairs:
        if gap and len(cells) == 2:
            is_content = cells[0].lower().endswith(IMAGE_SUFFIXES) or gap.search(cells[1])
            yield number, [cells[0], *(gap if is_content else _ANY_GAP).split(cells[1])]
        else:
            yield number, cells


def _gap_between_columns(rests: set[str], has_named_columns: bool) -> re.Pattern[str] | None:
    """Return what separates the columns after the file, or None if they are one name, such as 'sea lion'."""
    if all(map(_WIDE_GAP.search, rests)):
        return _WIDE_GAP
    words = [rest.split() for rest in rests]
    if len(set(map(len, words))) > 1 or len(words[0]) == 1:
        return None
    columns = [set(column) for column in zip(*words, strict=True)]
    numeric = [column for column in columns if all(map(_DECIMAL.fullmatch, column))]
    starts_with_fractions = columns[0] in numeric and not all(map(is_number, columns[0]))
    vary_independently = all(len(column) < len(rests) for column in columns)  # unlike 'grade 1', 'grade 2'
    are_columns = len(numeric) == len(columns) or starts_with_fractions or (numeric and vary_independently)
    return _ANY_GAP if has_named_columns or are_columns else None


def _records(path: Path, text: str) -> Iterator[_Record]:
    """Yield the objects of a JSON list with their positions, or those of JSON Lines with their lines."""
    if _JSON_LIST_START.match(text):
        documents = list(enumerate(_parse_json(path, text, first_line=1), start=1))
    else:
        lines = enumerate(re.split(r"\r\n?|\n", text), start=1)
        documents = [(number, _parse_json(path, line, number)) for number, line in lines if line.strip()]
    for number, document in documents:
        if not isinstance(document, dict):
            raise _not_records(path, f"Entry {number} is not an object")
        for record in label_studio.flattened(document):
            yield number, record


def _parse_json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _not_records(
            path, f"Line {first_line + error.lineno - 1} is not a whole JSON object"
        ) from error
    except (ValueError, RecursionError) as error:
        raise _not_records(path, "It has a value that is too long or too deeply nested") from error


def _not_records(path: Path, cause: str) -> BadInput:
    return BadInput(
        f'Cannot read {path} as a table. {cause}. Give each image an object such as {{"file": "1.jpg", '
        '"label": "cat"}, on a line of its own or in one JSON list.'
    )


def _json_rows(records: list[_Record]) -> Iterator[NumberedRow]:
    """Yield the keys as a heading, and then each record's values."""
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    yield 0, keys
    for number, record in records:
        yield number, [as_cell(record.get(key)) for key in keys]


def as_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_cell)
    return str(value).strip()
