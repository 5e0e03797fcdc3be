"""The images of some shards as a table, whichever kind the shards are."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.archives.members import Member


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
