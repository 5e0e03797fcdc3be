"""Reads the files that name a model's classes: text, a table or JSON.

A "key" here is what may stand beside a class name: its class number or its WordNet synset.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.archives import tree
from pipeline.data.labels import MAX_CLASSES, Labels, fold, is_number, is_synset
from pipeline.data.tabular import tables
from pipeline.data.tabular.headings import CLASS_NAME, CLASS_NUMBER, LABEL_FILE, find_columns
from pipeline.errors import BadInput

_MAX_MB = 100
_KEY_FIRST = re.compile(r"(?P<key>n\d{8}|[0-9]+)(?P<gap>\s*[,;:]\s*|\s+)(?P<name>.+)")
_KEY_LAST = re.compile(r"(?P<name>.*[^\s,:])(?P<gap>\s*[,:]\s*|\s+)(?P<key>[0-9]+),?")
_NUMBERED_ROW = re.compile(r"^[0-9]+[,;\t]", re.MULTILINE)
_NUMBER_AND_EMPTY_CELLS = re.compile(r"^([0-9]+)[,;\t][,;\t \r]*$", re.MULTILINE)
_MIN_DISTINCT_SHARE = 0.9  # ImageNet has two cranes
_LONGEST_CHANCE_RUN = 9  # names may well begin with 1, 2 and 3, but seldom count further

_Rows = list[list[str]]


def read_labels(path: Path, classes: int | None = None) -> Labels:
    """Read a label file. The model's number of `classes` helps to tell a title row from the first label."""
    text = tree.read_text(path, _MAX_MB)
    if text.count("\n") > 3 * MAX_CLASSES + LABEL_FILE.max_title_rows:
        raise BadInput(f"{path} has more than the {MAX_CLASSES:,} classes that a model may have.")
    is_json = path.suffix.lower() == ".json"
    labels = _from_json(path, text) if is_json else _from_text(path, text, classes)
    if not labels.names:
        raise BadInput(f"{path} has no labels. Put a name on each line.")
    if not all(labels.names):
        raise _no_name(path, str(labels.names.index("")))
    return labels


def _from_text(path: Path, text: str, classes: int | None) -> Labels:
    rows = _split_rows(path, text)
    _require_names_beside_numbers(path, text, rows)
    return _from_keyed_rows(path, rows, classes) or _from_plain_rows(path, rows, classes)


def _require_names_beside_numbers(path: Path, text: str, rows: _Rows) -> None:
    """Refuse a table whose name cells are empty, since its class numbers would be taken for the names."""
    has_heading = bool(rows) and len(rows[0]) > 1 and LABEL_FILE.count_known(rows[0]) > 1
    is_numbered_table = len(_NUMBERED_ROW.findall(text)) == len(rows)
    unnamed = _NUMBER_AND_EMPTY_CELLS.findall(text)
    if has_heading:
        unnamed += [cells[0] for cells in rows if len(cells) == 1 and is_number(cells[0])]
    if unnamed and (has_heading or is_numbered_table):
        raise _no_name(path, unnamed[0])


def _no_name(path: Path, number: str) -> BadInput:
    return BadInput(
        f"{path} has no name for class {number}. Fill in the names, or if they are the numbers, put one "
        "alone on each line."
    )


def _split_rows(path: Path, text: str) -> _Rows:
    # In a text file, a comma is part of a name such as "tench, Tinca tinca", unless a heading has one too.
    first_lines = text.lstrip().split("\n", LABEL_FILE.max_title_rows)[: LABEL_FILE.max_title_rows]
    has_comma_heading = any(LABEL_FILE.count_known(line.split(",")) > 1 for line in first_lines)
    delimiters = "\t;," if path.suffix.lower() == ".csv" or has_comma_heading else "\t;"
    rows = [cells for _, cells in tables.rows(path, text, delimiters)]
    if len(rows) != 1:
        return rows
    (cells,) = rows  # all the names are on one line
    names = cells if len(cells) > 1 else cells[0].split(",")
    return [[name.strip()] for name in names]


def _from_keyed_rows(path: Path, rows: _Rows, classes: int | None) -> Labels | None:
    """Read rows that each have a key beside the name. Returns None if they do not."""
    first_rows = rows[: LABEL_FILE.max_title_rows + 1]
    title_rows = next((index for index, cells in enumerate(first_rows) if _has_key(cells)), 0)
    heading = rows[title_rows - 1] if title_rows else []
    body = rows[title_rows:]
    if title_rows and len(rows) == classes and not LABEL_FILE.count_known(heading):
        return None  # what looked like titles are classes too
    if len(body) < 2 or not all(map(_has_key, body)):
        return None
    if all(len(cells) == 1 for cells in body):
        return _from_lines(path, [cells[0].strip("{} ") for cells in body], has_title=title_rows > 0)
    return _from_table(path, LABEL_FILE.words(heading), body)


def _from_plain_rows(path: Path, rows: _Rows, classes: int | None) -> Labels:
    """Read a name from each row, below a heading if there are more rows than classes."""
    surplus = len(rows) - classes if classes else 0
    if 0 < surplus <= LABEL_FILE.max_title_rows and LABEL_FILE.count_known(rows[surplus - 1]):
        heading = rows[surplus - 1]
        body = rows[surplus:]
        events.note(f"Taking '{', '.join(heading)}' in {path} as a heading.")
        return Labels(_names(LABEL_FILE.words(heading), body, range(max(map(len, body)))))
    return Labels(tuple(", ".join(cells).rstrip(",") for cells in rows))


def _has_key(cells: list[str]) -> bool:
    """Whether the row has a synset or a number, and something beside it."""
    if len(cells) == 1:
        line = cells[0].strip("{} ")
        return bool(_KEY_FIRST.fullmatch(line) or _KEY_LAST.fullmatch(line))
    values = [tables.whole_number(cell) for cell in cells if cell]
    return len(values) > 1 and any(is_synset(value) or is_number(value) for value in values)


def _from_lines(path: Path, lines: list[str], *, has_title: bool) -> Labels | None:
    """Read lines such as "0 cat". Returns None if the numbers are part of the names, as in "1 cent"."""
    matches = _match_all(_KEY_FIRST, lines) or _match_all(_KEY_LAST, lines)
    if not matches:
        return None
    rows = _rows_with_two_keys(matches)
    if rows:
        return _from_table(path, [], rows)
    rows = [[match["key"], _unquoted(match["name"])] for match in matches]
    keys_are_numbers = all(is_number(match["key"]) for match in matches)
    if not keys_are_numbers or all(is_synset(match["name"]) for match in matches):
        return _from_table(path, [], rows)

    if _numbers_belong_to_names(path, matches, has_title=has_title):
        return None
    labels = _from_table(path, [], rows)
    if labels and _is_space_separated(matches):
        events.note(f"Taking the numbers in {path} as class numbers, so the first is '{labels.names[0]}'.")
    return labels


def _rows_with_two_keys(matches: list[re.Match[str]]) -> _Rows:
    """Split lines such as "0 n01440764 tench" in three. Returns no rows if they have only one key."""
    inner_matches = _match_all(_KEY_FIRST, [match["name"] for match in matches])
    if not inner_matches:
        return []
    second_keys = [match["key"] for match in inner_matches]
    is_comma_separated = all(match["gap"].strip() == "," for match in (*matches, *inner_matches))
    second_is_number = (is_synset(matches[0]["key"]) or is_comma_separated) and _is_consecutive(second_keys)
    if not (second_is_number or all(map(is_synset, second_keys))):
        return []
    return [
        [outer["key"], inner["key"], _unquoted(inner["name"])]
        for outer, inner in zip(matches, inner_matches, strict=True)
    ]


def _numbers_belong_to_names(path: Path, matches: list[re.Match[str]], *, has_title: bool) -> bool:
    """Whether each line's number is part of its name. Raises BadInput where that is ambiguous."""
    keys = [match["key"] for match in matches]
    is_consecutive = _is_consecutive(keys)
    distinct_names = {fold(match["name"]).removesuffix("s") for match in matches}
    names_repeat = len(distinct_names) < _MIN_DISTINCT_SHARE * len(matches)  # "1 star", "2 stars"
    may_be_chance = (  # "1 cent", "2 euro"
        _is_space_separated(matches)
        and not has_title
        and len(keys) <= _LONGEST_CHANCE_RUN
        and min(map(int, keys)) > 0
    )
    is_model_number = matches[0].re is _KEY_LAST and not is_consecutive  # "Boeing 747"
    if not (names_repeat or may_be_chance or is_model_number):
        return False

    example = matches[0].string
    if is_consecutive and not names_repeat and keys != sorted(keys, key=int):
        raise BadInput(
            f"The number in '{example}' of {path} may be a class number, or part of its name. If it is a "
            "class number, put a tab between the two. If not, give the names as a JSON list."
        )
    if is_consecutive:
        events.note(
            f"Taking the numbers in {path} as part of the names, as in '{example}'. If they are class "
            "numbers, put a tab between each number and its name."
        )
    return True


def _is_space_separated(matches: list[re.Match[str]]) -> bool:
    return any(not match["gap"].strip() for match in matches)


def _match_all(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    """Return a match for every line, or an empty list if any line does not match."""
    matches = list(filter(None, map(pattern.fullmatch, lines)))
    return matches if len(matches) == len(lines) else []


def _unquoted(name: str) -> str:
    match = re.fullmatch(r"""(['"])(.*)\1,?""", name)
    return match[2] if match else name


def _from_table(path: Path, heading: list[str], rows: _Rows) -> Labels | None:
    """Read a table. Returns None if it has no synsets, no class numbers and no heading over the names."""
    widths = set(map(len, rows))
    if len(widths) > 1 and all(is_number(cells[-1]) and not is_number(cells[0]) for cells in rows):
        # The names have unquoted commas. Move the number to the front, so that it is in one column.
        rows = [[cells[-1], *cells[:-1]] for cells in rows]
        heading = []
    if len(heading) < min(widths):
        heading = []

    table = {column: [tables.whole_number(cells[column]) for cells in rows] for column in range(min(widths))}
    synset_columns = [column for column, values in table.items() if all(map(is_synset, values))]
    numeric = {column: values for column, values in table.items() if all(map(is_number, values))}
    name_columns = [
        column for column in range(max(widths)) if column not in numeric and column not in synset_columns
    ]
    if numeric and not name_columns and not synset_columns:  # the names are numbers too
        name_column = max(find_columns(heading, numeric, *CLASS_NAME) or numeric)
        name_columns = [name_column]
        del numeric[name_column]

    order = _row_order(path, heading, numeric)
    if order is not None:
        rows = [rows[index] for index in order]
    elif not synset_columns and not find_columns(heading, name_columns, *CLASS_NAME):
        return None
    synsets = tuple(cells[synset_columns[0]] for cells in rows) if synset_columns else None
    return Labels(_names(heading, rows, name_columns or synset_columns), synsets)


def _names(heading: list[str], rows: _Rows, columns: Collection[int]) -> tuple[str, ...]:
    """Return each row's name: from the column that is headed as the name, or else all `columns` joined."""
    headed = find_columns(heading, columns, *CLASS_NAME)
    if headed and headed[0] == len(heading) - 1:
        # Cells past the last heading are the rest of a name that has commas.
        columns = [column for column in columns if column >= headed[0]]
    elif headed:
        columns = headed[:1]

    def name(cells: list[str]) -> str:
        parts = [cells[column] for column in columns if column < len(cells) and cells[column]]
        return ", ".join(parts).rstrip(",")

    return tuple(map(name, rows))


def _is_consecutive(values: list[str]) -> bool:
    """Whether the values are all the numbers from 0, or from 1, in any order."""
    numbers = sorted(map(int, filter(is_number, values)))
    return numbers in (list(range(len(values))), list(range(1, len(values) + 1)))


def _row_order(path: Path, heading: list[str], numeric: dict[int, list[str]]) -> list[int] | None:
    """Return the rows' indices in order of class number, or None if no column has class numbers."""
    columns = (
        find_columns(heading, numeric, *CLASS_NUMBER)
        or [column for column, values in numeric.items() if _is_consecutive(values)]
        or [column for column, values in numeric.items() if min(map(int, values)) == 0]
    )
    if not columns:
        return None
    candidates = [list(map(int, numeric[column])) for column in columns]
    order, *other_orders = (sorted(range(len(numbers)), key=numbers.__getitem__) for numbers in candidates)
    if any(other != order for other in other_orders):
        raise BadInput(
            f"Cannot tell which column of {path} has the class numbers. Give only that one the heading "
            "'class_id'."
        )
    _check_numbering(path, min(map(sorted, candidates)), rows_are_sorted=order == sorted(order))
    return order


def _check_numbering(path: Path, numbers: list[int], *, rows_are_sorted: bool) -> None:
    """Refuse sorted class numbers whose gaps or repeats look like a mistake, and note other oddities."""
    if _is_consecutive(list(map(str, numbers))):
        if numbers[0] == 1:
            events.note(f"{path} counts from 1, so its class 1 is taken as the model's first output.")
        return
    if numbers[0] == 0 or not rows_are_sorted or len(set(numbers)) < len(numbers):
        start = min(numbers[0], 1)
        near = next(expected for expected, number in enumerate(numbers, start) if expected != number)
        raise BadInput(
            f"{path} numbers its classes, but lacks or repeats one near {near}. Give each class one line."
        )
    events.note(f"The class numbers in {path} have gaps, so its rows are taken as the outputs in order.")


def _from_json(path: Path, text: str) -> Labels:
    try:
        entries: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise _bad_json(path, f"is not valid JSON at line {error.lineno}, column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise _bad_json(path, "cannot be read as JSON") from error
    if isinstance(entries, dict):
        entries = _unwrap_config(entries)
    if isinstance(entries, dict):
        entries = _map_to_list(entries)
    if not isinstance(entries, list):
        raise _bad_json(path, "holds neither a list nor a map")

    names = entries
    synsets = None
    if entries and all(map(_is_keras_entry, entries)):
        names = [name for _, name in entries]
        synsets = tuple(synset for synset, _ in entries)
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name.strip():
            raise _bad_json(path, f"has no name for class {index}")
    return Labels(tuple(name.strip() for name in names), synsets)


def _unwrap_config(document: dict[str, Any]) -> Any:
    """Return the labels inside a config, such as that of transformers, or else the document itself."""
    for key in ("id2label", "labels", "classes", "names"):
        if isinstance(document.get(key), dict | list):
            return document[key]
    return document


def _map_to_list(entries: dict[str, Any]) -> list[Any]:
    """Order a map from index to name, or from name to index. A missing index gives None."""
    count = len(entries)
    if all(type(index) is int for index in entries.values()):  # ImageFolder's class_to_idx
        entries = {str(index): name for name, index in entries.items()}
    return [entries.get(str(index)) for index in range(count)]


def _is_keras_entry(entry: Any) -> bool:
    """Keras gives each class as [synset, name]."""
    return isinstance(entry, list) and len(entry) == 2 and is_synset(str(entry[0]))


def _bad_json(path: Path, cause: str) -> BadInput:
    return BadInput(f'{path} {cause}. Give a list of names, or a map such as {{"0": "cat", "1": "dog"}}.')
