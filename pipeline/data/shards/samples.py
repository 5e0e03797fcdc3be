"""The images of some shards as a table, whichever kind the shards are."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from pipeline.archives.members import Member
from pipeline.data.dataset import short_digest
from pipeline.data.tabular import headings, list_rows

_MAX_CELL_LENGTH = 256
_KEPT_LENGTH = 32
_CUT = " [cut] "


def as_cell(value: Any, *, keep_whole: bool) -> str:
    """Cut a long value, such as an embedding, since every sample's cells are held. Equal ones stay equal."""
    text = list_rows.as_cell(value)
    if keep_whole or len(text) <= _MAX_CELL_LENGTH:
        return text
    return f"{text[:_KEPT_LENGTH]}{_CUT}{short_digest(text.encode(errors='surrogatepass'))}"


def is_shortened(cell: str) -> bool:
    return cell.startswith(_CUT, _KEPT_LENGTH)


@lru_cache
def may_hold_labels(column: str, named: str | None) -> bool:
    """Whether this is the column that --label-column names, or has a heading such as `labels`."""
    word, named_word = headings.IMAGE_LIST.words([column, named or ""])
    return word == named_word or headings.matches(word, headings.LABEL)


@dataclass(frozen=True)
class Sample:
    image: Member
    name: tuple[str, ...]
    """The folders and the file name that the image had before it was packed."""
    cells: dict[str, str]
    """What is stored with it, by column."""


@dataclass
class Samples:
    path: Path
    """The first shard, for messages."""
    heading: list[str] = field(default_factory=list)
    image_column: int = 0
    rows: list[Sample] = field(default_factory=list)
    label_column: str | None = None
    """The column that the format itself marks as the class."""
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """What the numbers in a column stand for, where the shards say."""
