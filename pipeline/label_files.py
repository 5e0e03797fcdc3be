"""Files that name a model's classes: text, a table or JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline import events, files, tables
from pipeline.errors import BadInput
from pipeline.labels import Labels, is_synset
from pipeline.models.architecture import MAX_CLASSES

_MOST_MB = 100
_HEADING = re.compile(
    r"#.*|(class|label|category)?[ _-]?(names?|labels?|class(es)?|categor(y|ies)|id|index|synset)",
    re.IGNORECASE,
)
_KEYED = re.compile(r"(n\d{8}|[0-9]+)\s*[\s,;:]\s*(.+)")
_MOST_TITLE_ROWS = 3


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
    # In a text file, a comma is part of a name such as "tench, Tinca tinca".
    rows = [cells for _, cells in tables.rows(path, text, "\t;," if path.suffix.lower() == ".csv" else "\t;")]
    if len(rows) == 1:
        rows = [[name.strip()] for name in (rows[0] if len(rows[0]) > 1 else rows[0][0].split(","))]
    for titles in range(min(_MOST_TITLE_ROWS, len(rows) - 2) + 1):
        keyed = [_keyed(cells) for cells in _under(rows[titles - 1] if titles else [], rows[titles:])]
        if all(keyed) and (labels := _by_keys(path, [each for each in keyed if each])):
            return labels
    extra = len(rows) - classes if classes else 0
    if 0 < extra <= _MOST_TITLE_ROWS and all(map(_HEADING.fullmatch, rows[extra - 1])):
        events.note(f"Taking '{', '.join(rows[extra - 1])}' in {path} as a heading.")
        rows = rows[extra:]
    return Labels(tuple(", ".join(cells).rstrip(",") for cells in rows))


def _under(heading: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Without the columns whose headings show them to be about something else."""
    kept = [place for place, word in enumerate(heading) if _HEADING.fullmatch(word)]
    return [[cells[at] for at in kept if at < len(cells)] for cells in rows] if len(kept) > 1 else rows


def _keyed(cells: list[str]) -> tuple[str, str] | None:
    """A synset or a class number, and the name beside it."""
    cells = [cell for cell in map(tables.whole_number, cells) if cell]
    for key in (*filter(is_synset, cells), *filter(str.isdecimal, cells[:1] + cells[-1:])):
        rest = [cell for cell in cells if cell != key and not (is_synset(key) and cell.isdecimal())]
        if len(cells) > 1:
            return key, ", ".join(rest) or key
    found = _KEYED.fullmatch(cells[0].strip("{} ")) if len(cells) == 1 else None
    return (found[1], _unquoted(found[2])) if found else None


def _unquoted(name: str) -> str:
    found = re.fullmatch(r"""(['"])(.*)\1,?""", name)
    return found[2] if found else name


def _by_keys(path: Path, pairs: Sequence[tuple[str, str]]) -> Labels | None:
    keys, names = zip(*pairs, strict=True) if pairs else ((), ())
    if keys and all(map(is_synset, keys)):
        return Labels(names, keys)
    if len(keys) < 2 or not all(key.isascii() and key.isdecimal() and len(key) < 9 for key in keys):
        return None
    numbers = sorted(map(int, keys))
    if numbers not in (list(range(len(keys))), list(range(1, len(keys) + 1))):
        if numbers[0] == 0:
            missing = next(index for index, number in enumerate(numbers) if index != number)
            raise BadInput(
                f"{path} numbers its classes, but lacks or repeats one near {missing}. Give each one line."
            )
        return None  # names that begin with a number, such as "10 cents"
    if numbers[0] == 1:
        events.note(f"{path} counts from 1, so its class 1 is taken as the model's first output.")
    return Labels(tuple(name for _, name in sorted(zip(map(int, keys), names, strict=True))))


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
