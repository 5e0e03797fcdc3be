"""The options of `pipe audit`."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.data.column_choice import ColumnChoice
from pipeline.errors import require_range
from stages.common import options as common
from stages.common.column_options import COLUMNS
from stages.common.declarations import Group, option, section, shared
from stages.common.option_kinds import INTEGER, LOCATION, PATH, WORD

DEFAULT_BACKBONE = "hf/facebook/dinov2-small"
DEFAULT_SIDE = 112
NO_BACKBONE = "none"


@dataclass(frozen=True)
class AuditOptions:
    data: str | None = shared(common.DATA)
    columns: ColumnChoice = section(ColumnChoice, COLUMNS)
    limit: int | None = shared(common.LIMIT, help="Check a reproducible sample of N images of each split.")
    skip_bad: bool = shared(common.SKIP_BAD, default=False, help="Go on past a damaged or missing shard.")
    pretrained: str = option(
        LOCATION,
        f"The backbone whose features check the labels, as in `pipe train`. With {NO_BACKBONE}, only "
        "duplicates are found.",
        Group.MODEL,
        default=DEFAULT_BACKBONE,
        metavar="MODEL",
    )
    size: int | None = option(
        INTEGER,
        "The side of the backbone's input, in pixels.",
        Group.MODEL,
        shown_default=f"{DEFAULT_SIDE}, or another backbone's own",
    )
    device: str | None = option(
        WORD, "Where the backbone runs.", Group.RUNTIME, choices=common.TRAINING_DEVICES
    )
    save: Path | None = option(
        PATH,
        "The CSV file to write. The page of pictures goes beside it.",
        Group.OUTPUT,
        shown_default="artifacts/NAME-audit.csv",
    )

    def __post_init__(self) -> None:
        require_range("--limit", self.limit, 1)
        require_range("--size", self.size, 8, 4096)
