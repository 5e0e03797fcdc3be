"""Files that name a model's classes: text, a table or JSON."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipeline import events, files
from pipeline.data.labels import MAX_CLASSES, Labels, fold, is_number, is_synset
from pipeline.data.tabular import tables
from pipeline.errors import BadInput

_MOST_MB = 100
_CLASS = r"(class(es)?|labels?|categor(y|ies)|target)"
_NUMBER = r"(id|index|idx|number|num|no)"
# Of the columns that may have the class's number or its name, the one with the earliest heading here has.
_NUMBER_HEADINGS = (rf"{_CLASS} ?{_NUMBER}?", _NUMBER)
_NAME_HEADINGS = (rf"({_CLASS}|display)? ?names?", _CLASS)
_HEADING = re.compile("|".join((r"#.*|synsets?|wnid", *_NUMBER_HEADINGS, *_NAME_HEADINGS)))
_KEY_FIRST = re.compile(r"(?P<key>n\d{8}|[0-9]+)(?P<gap>\s*[,;:]\s*|\s+)(?P<name>.+)")
_KEY_LAST = re.compile(r"(?P<name>.*[^\s,:])(?P<gap>\s*[,:]\s*|\s+)(?P<key>[0-9]+),?")
_MOST_TITLE_ROWS = 3
_FEWEST_DISTINCT = 0.9  # ImageNet has two cranes
_LONGEST_CHANCE_RUN = 9  # names may well begin with 1, 2 and 3, but seldom run on

_Rows = list[list[str]]


def read_labels(path: Path, classes: int | None = None) -> Labels:
    """The model's number of `classes` tells a title row from a first label."""
    text = files.read_text(path, _MOST_MB)
    if text.count("\n") > 3 * MAX_CLASSES + _MOST_TITLE_ROWS:
        raise BadInput(f"{path} has more than the {MAX_CLASSES:,} classes that a model may have.")
    is_json = path.suffix.lower() == ".json"
    labels = _from_json(path, text) if is_json else _from_rows(path, text, classes)
    if not labels.names:
        raise BadInput(f"{path} has no labels. Put a name on each line.")
    return labels


def _from_rows(path: Path, text: str, classes: int | None) -> Labels:
    # In a text file, a comma is part of a name such as "tench, Tinca tinca", unless a heading has it too.
    starts = text.lstrip().split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS]
    has_commas = path.suffix.lower() == ".csv" or any(_headings(line.split(",")) > 1 for line in starts)
    rows = [cells for _, cells in tables.rows(path, text, "\t;," if has_commas else "\t;")]
    if len(rows) == 1:
        rows = [[name.strip()] for name in (rows[0] if len(rows[0]) > 1 else rows[0][0].split(","))]
    titles = next((at for at, cells in enumerate(rows[: _MOST_TITLE_ROWS + 1]) if _has_key(cells)), 0)
    heading, body = rows[titles - 1] if titles else [], rows[titles:]
    is_all_classes = titles and len(rows) == classes and not _headings(heading)
    if len(body) > 1 and all(map(_has_key, body)) and not is_all_classes:
        is_lines = all(len(cells) == 1 for cells in body)
        found = (
            _from_lines(path, [cells[0].strip("{} ") for cells in body], is_headed=bool(titles))
            if is_lines
            else _from_table(path, heading, body)
        )
        if found:
            return found
    extra = len(rows) - classes if classes else 0
    if 0 < extra <= _MOST_TITLE_ROWS and _headings(heading := rows[extra - 1]):
        events.note(f"Taking '{', '.join(heading)}' in {path} as a heading.")
        rows = rows[extra:]
        return Labels(_names(heading, rows, range(max(map(len, rows)))))
    return Labels(tuple(", ".join(cells).rstrip(",") for cells in rows))


def _headings(cells: list[str]) -> int:
    return sum(_HEADING.fullmatch(_word(cell)) is not None for cell in cells)


def _word(cell: str) -> str:
    return fold(cell.replace("-", " ")).strip('"')


def _has_key(cells: list[str]) -> bool:
    """Whether it has a synset or a number, and something beside it."""
    if len(cells) == 1:
        return any(each.fullmatch(cells[0].strip("{} ")) for each in (_KEY_FIRST, _KEY_LAST))
    filled = [tables.whole_number(cell) for cell in cells if cell]
    return len(filled) > 1 and any(is_synset(cell) or is_number(cell) for cell in filled)


def _from_lines(path: Path, lines: list[str], *, is_headed: bool) -> Labels | None:
    """None if the numbers are part of the names, as in "1 cent" and "2 euro"."""
    if not (found := _matches(_KEY_FIRST, lines) or _matches(_KEY_LAST, lines)):
        return None
    keys, names = [each["key"] for each in found], [each["name"] for each in found]
    rows = [[key, _unquoted(name)] for key, name in zip(keys, names, strict=True)]
    if inner := _matches(_KEY_FIRST, names):
        seconds = [each["key"] for each in inner]
        is_divided = all(each["gap"].strip() == "," for each in (*found, *inner))
        if all(map(is_synset, seconds)) or ((is_synset(keys[0]) or is_divided) and _is_count(seconds)):
            rows = [
                [key, each["key"], _unquoted(each["name"])] for key, each in zip(keys, inner, strict=True)
            ]
    if len(rows[0]) > 2 or not all(map(is_number, keys)) or all(map(is_synset, names)):
        return _from_table(path, [], rows)

    is_spaced, is_count = not all(each["gap"].strip() for each in found), _is_count(keys)
    repeats = len({fold(name).removesuffix("s") for name in names}) < _FEWEST_DISTINCT * len(names)
    is_short = is_spaced and not is_headed and len(keys) <= _LONGEST_CHANCE_RUN and min(map(int, keys)) > 0
    if repeats or is_short or (found[0].re is _KEY_LAST and not is_count):
        if is_count and not repeats and keys != sorted(keys, key=int):
            raise BadInput(
                f"The number in '{lines[0]}' of {path} may be the class's, or part of its name. If the "
                "class's, put a tab between the two. If not, give the names as a JSON list."
            )
        if is_count:
            events.note(
                f"Taking the numbers in {path} as part of the names, as in '{lines[0]}'. If they are class "
                "numbers, put a tab between each and its name."
            )
        return None
    labels = _from_table(path, [], rows)
    if labels and is_spaced:
        events.note(f"Taking the numbers in {path} as class numbers, so the first is '{labels.names[0]}'.")
    return labels


def _matches(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    """For every line, or for none."""
    found = list(filter(None, map(pattern.fullmatch, lines)))
    return found if len(found) == len(lines) else []


def _unquoted(name: str) -> str:
    found = re.fullmatch(r"""(['"])(.*)\1,?""", name)
    return found[2] if found else name


def _from_table(path: Path, heading: list[str], rows: _Rows) -> Labels | None:
    """None if no column has synsets or class numbers."""
    widths = set(map(len, rows))
    if len(widths) > 1 and all(is_number(cells[-1]) and not is_number(cells[0]) for cells in rows):
        heading, rows = [], [[cells[-1], *cells[:-1]] for cells in rows]  # after names with bare commas
    heading = heading if len(heading) >= min(widths) else []
    columns = {at: [tables.whole_number(cells[at]) for cells in rows] for at in range(min(widths))}
    synsets = [at for at, column in columns.items() if all(map(is_synset, column))]
    numbers = {at: column for at, column in columns.items() if all(map(is_number, column))}
    rest = [at for at in range(max(widths)) if at not in numbers and at not in synsets]
    if not rest and not synsets and numbers:  # the names are numbers too
        rest = _headed(heading, numbers, _NAME_HEADINGS)[-1:] or [max(numbers)]
        del numbers[rest[0]]
    order = _order(path, heading, numbers)
    if order is None and not synsets:
        return Labels(_names(heading, rows, rest)) if _headed(heading, rest, _NAME_HEADINGS) else None
    rows = rows if order is None else [rows[at] for at in order]
    return Labels(
        _names(heading, rows, rest or synsets),
        tuple(cells[synsets[0]] for cells in rows) if synsets else None,
    )


def _headed(heading: list[str], among: Collection[int], patterns: tuple[str, ...]) -> list[int]:
    words = {at: _word(heading[at]) for at in among if at < len(heading)}
    found = ([at for at, word in words.items() if re.fullmatch(each, word)] for each in patterns)
    return next(filter(None, found), [])


def _names(heading: list[str], rows: _Rows, among: Collection[int]) -> tuple[str, ...]:
    if named := _headed(heading, among, _NAME_HEADINGS)[:1]:
        # Cells past a last heading are the rest of a name that has commas.
        among = [at for at in among if at == named[0] or named[0] == len(heading) - 1 < at]
    return tuple(
        ", ".join(cells[at] for at in among if at < len(cells) and cells[at]).rstrip(",") for cells in rows
    )


def _is_count(column: list[str]) -> bool:
    """Whether it has every number from 0, or from 1, in any order."""
    numbers = sorted(map(int, filter(is_number, column)))
    return numbers in (list(range(len(column))), list(range(1, len(column) + 1)))


def _order(path: Path, heading: list[str], numbers: dict[int, list[str]]) -> list[int] | None:
    """The rows by their class numbers, if a column has those."""
    headed = _headed(heading, numbers, _NUMBER_HEADINGS)
    places = (
        headed
        or [at for at in numbers if _is_count(numbers[at])]
        or [at for at in numbers if min(map(int, numbers[at])) == 0]
    )
    if not places:
        return None
    columns = [list(map(int, numbers[at])) for at in places]
    order, *others = (sorted(range(len(column)), key=column.__getitem__) for column in columns)
    if any(other != order for other in others):
        raise BadInput(
            f"Cannot tell which column of {path} has the class numbers. Give that one alone the heading "
            "'class_id'."
        )
    found = min(map(sorted, columns))
    if not _is_count(list(map(str, found))):
        if found[0] == 0 or order != sorted(order) or len(set(found)) < len(found):
            near = next(due for due, number in enumerate(found, min(found[0], 1)) if due != number)
            raise BadInput(
                f"{path} numbers its classes, but lacks or repeats one near {near}. Give each one line."
            )
        events.note(f"The class numbers in {path} have gaps, so its rows are taken as the outputs in order.")
    elif found[0] == 1:
        events.note(f"{path} counts from 1, so its class 1 is taken as the model's first output.")
    return order


def _from_json(path: Path, text: str) -> Labels:
    def refuse(cause: str) -> BadInput:
        return BadInput(f'{path} {cause}. Give a list of names, or a map such as {{"0": "cat", "1": "dog"}}.')

    try:
        entries: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise refuse(f"is not valid JSON at line {error.lineno}, column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise refuse("is not JSON that can be read") from error
    if isinstance(entries, dict):  # as in a transformers config
        entries = next(
            (
                entries[key]
                for key in ("id2label", "labels", "classes", "names")
                if isinstance(entries.get(key), dict | list)
            ),
            entries,
        )
    if isinstance(entries, dict):
        count = len(entries)
        if all(type(index) is int for index in entries.values()):  # as ImageFolder's class_to_idx
            entries = {str(index): name for name, index in entries.items()}
        entries = [entries.get(str(index)) for index in range(count)]
    if not isinstance(entries, list):
        raise refuse("holds neither a list nor a map")
    # Keras gives each class as its synset and its name.
    is_paired = entries and all(
        isinstance(each, list) and len(each) == 2 and is_synset(str(each[0])) for each in entries
    )
    names = [each[1] for each in entries] if is_paired else entries
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name.strip():
            raise refuse(f"has no name for class {index}")
    return Labels(
        tuple(name.strip() for name in names), tuple(each[0] for each in entries) if is_paired else None
    )
