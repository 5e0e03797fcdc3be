"""Recognises a multi-label list, and tells joined tags from class names that only hold a comma or a space."""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from pipeline import events, formatting
from pipeline.data.column_choice import ColumnChoice
from pipeline.data.labels import fold, is_number, ordered_classes
from pipeline.data.tabular.labelled_rows import ROBOFLOW_UNLABELLED, LabelledRow

_MAX_SHARE_OF_SLIPS = 0.02
_MIN_CLEAR_SHARE = 0.1
_NO_TAG = ("nan", "n/a", "#n/a", "null")
_RARE_IN_NAMES = re.compile(r"\s*[|;]\s*|,(?=\S)")
_BAR_OR_SEMICOLON = re.compile(r"\s*[|;]\s*")
_COMMA = re.compile(r"\s*,\s*")
_PLUS = re.compile(r"(?<=[^+\s])\s*\+\s*(?=[^+\s])")
_SPACE = re.compile(r"\s+")
_JOINER = re.compile(r"\s*[+/&]\s*")
_ANY_MARK = re.compile(r"\s*[|;,+/&]\s*")
_NUMBERS = re.compile(r"[0-9]+( [0-9]+)*")


def with_tags_apart(
    path: Path, rows: list[LabelledRow], choice: ColumnChoice, *, in_columns: bool
) -> list[LabelledRow] | None:
    """Return the rows with each tag as a label of its own, or None if the list is not multi-label.

    How a label is split never depends on --multi-label, so that a bundle reads its list as training did.
    """
    if choice.multi_label is False:
        return None
    is_stated = bool(choice.multi_label)
    labels = dict.fromkeys(label for row in rows for label in row.labels)
    has_lists = any(len(row.labels) > 1 for row in rows)
    repeated, images = _count_repeated(rows)
    has_rows = repeated > max(1, _MAX_SHARE_OF_SLIPS * images)
    has_surplus = any(cell in labels for row in rows for cell in row.surplus)
    may_be_joined = not (in_columns or has_lists or has_rows or has_surplus)
    joins_tags = may_be_joined and any(_joins_tags(labels, mark) for mark in (_RARE_IN_NAMES, _COMMA, _SPACE))
    if not (is_stated or has_lists or has_rows or has_surplus or joins_tags):
        _warn_of_doubts(path, rows, labels)
        return None

    separator = _main_separator(labels) if may_be_joined else None
    tags_of = (
        {label: [label] for label in labels} if in_columns else _split(labels, separator, choice.known_tags)
    )
    tagged = [
        row._replace(
            labels=[*(tag for label in row.labels for tag in tags_of[label]), *filter(None, row.surplus)]
        )
        for row in rows
    ]
    if not is_stated:
        _warn_if_few_have_several(path, tagged)
    return tagged


def all_tags(
    path: Path, rows: list[LabelledRow], headings: Sequence[str], class_numbers: dict[str, int]
) -> tuple[str, ...]:
    """Return every tag of the list, even a column's that no image has, and say that it is multi-label."""
    in_columns = [name for name in headings if name != ROBOFLOW_UNLABELLED]
    tags = ordered_classes([*in_columns, *(tag for row in rows for tag in row.labels)], class_numbers)
    named = f": {formatting.some_of(tags, 8)}" if not all(map(is_number, tags)) else ""
    noun = "tag" if len(tags) == 1 else "tags"
    events.note(f"Reading {path} as multi-label data, with {len(tags):,} {noun}{named}.")
    return tags


def _count_repeated(rows: list[LabelledRow]) -> tuple[int, int]:
    """Return how many images have several labels, and how many there are."""
    labels_of: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        labels_of[row.split, row.file].update(row.labels)
    several = (labels for labels in labels_of.values() if len(labels) > 1)
    return sum(len(set(map(fold, labels))) > 1 for labels in several), len(labels_of)


def _warn_if_few_have_several(path: Path, rows: list[LabelledRow]) -> None:
    several, images = _count_repeated(rows)
    if several < _MIN_CLEAR_SHARE * images:
        events.warn(
            f"Only {several:,} of the {images:,} images of {path} have several labels, which makes it "
            "multi-label data. If those are mistakes, correct them. If not, --multi-label ends this warning."
        )


def _main_separator(labels: Collection[str]) -> re.Pattern[str] | None:
    def count(mark: re.Pattern[str]) -> int:
        return sum(bool(mark.search(label)) for label in labels)

    commonest = max((_BAR_OR_SEMICOLON, _COMMA, _PLUS), key=count)
    if count(commonest):
        return commonest
    return _SPACE if _joins_tags(labels, _SPACE) else None


def _split(
    labels: Collection[str], separator: re.Pattern[str] | None, known_tags: Collection[str]
) -> dict[str, list[str]]:
    """Return each label's tags. A known tag stays whole, and any other mark splits only into other tags."""
    known = set(map(fold, known_tags))
    parts_of = {
        label: separator.split(label) if separator and fold(label) not in known else [label]
        for label in labels
    }
    seen = known | {fold(part) for parts in parts_of.values() for part in parts}

    def tags_in(part: str) -> list[str]:
        if fold(part) in known:
            return [part]
        for mark, tags in ((_ANY_MARK, seen), (_SPACE, known)):
            if all(fold(piece) in tags for piece in mark.split(part)) and mark.search(part):
                return mark.split(part)
        return [part] if part and part.lower() not in _NO_TAG else []

    return {
        label: [sys.intern(tag) for part in parts for tag in tags_in(part)]
        for label, parts in parts_of.items()
    }


def _joined_labels(labels: Collection[str], mark: re.Pattern[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the labels that have the mark, those of them with a tag as a part, and those with only tags."""
    parts_of = {label: mark.split(label.casefold()) for label in labels}
    joined = [label for label, parts in parts_of.items() if len(parts) > 1]
    # A tag can stand alone, or at either end. A word of a name keeps its place.
    ends = [(parts[0], parts[-1]) for parts in parts_of.values() if len(set(parts)) == len(parts)]
    free = {first for first, _ in ends} & {last for _, last in ends}
    partly_free = [label for label in joined if free.intersection(parts_of[label])]
    return joined, partly_free, [label for label in joined if free.issuperset(parts_of[label])]


def _joins_tags(labels: Collection[str], mark: re.Pattern[str]) -> bool:
    joined, partly_free, wholly_free = _joined_labels(labels, mark)
    lists = partly_free if mark is _RARE_IN_NAMES else wholly_free
    part_lists = [mark.split(label.casefold()) for label in labels]
    are_numbers = all(map(_NUMBERS.fullmatch, labels)) and len(set(map(len, part_lists))) > 1
    return 2 * len(lists) > len(joined) or are_numbers or _are_combinations(part_lists)


def _warn_of_doubts(path: Path, rows: list[LabelledRow], labels: Collection[str]) -> None:
    """Name what may be several tags in a list that is read with one class for each image."""
    with_rare_mark, likeliest, _ = _joined_labels(labels, _RARE_IN_NAMES)
    with_comma, partly_free, _ = _joined_labels(labels, _COMMA)
    candidates = [
        *likeliest,
        *with_rare_mark,
        *(partly_free if 2 * len(partly_free) > len(with_comma) else ()),
    ]
    doubtful = _joins_other_labels(labels) or next(iter(candidates), None)
    if doubtful:
        events.warn(
            f"Taking '{doubtful}' in {path} as the name of one class. "
            "If it lists several tags, add --multi-label."
        )
    lines = [row.line for row in rows if any(row.surplus)]
    if lines:
        events.warn(
            f"Ignoring the cells after the last column on {len(lines):,} line(s) of {path}, such as line "
            f"{lines[0]}. Put a name that has a comma in quotes. If they are further tags, add --multi-label."
        )


def _joins_other_labels(labels: Collection[str]) -> str | None:
    """Return a label such as 'desert+sea' whose parts are all labels too."""
    for label in labels:
        parts = _JOINER.split(label)
        if len(parts) > 1 and all(part in labels for part in parts):
            return label
    return None


def _are_combinations(tag_lists: list[list[str]]) -> bool:
    """Whether few tags make many labels, of many lengths."""
    tag_count = len({tag for tags in tag_lists for tag in tags})
    return len(tag_lists) > 1.5 * tag_count and len(set(map(len, tag_lists))) > 2
