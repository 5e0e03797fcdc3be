"""The options of `pipe bench-feed`."""

from dataclasses import dataclass, field

from pipeline.engines.base import MAX_BATCH_SIZE
from pipeline.errors import (
    require_choice,
    require_range,
)
from pipeline.feeds.registry import FEEDS
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.training.settings import TrainSettings

DATALOADER = "dataloader"


@dataclass(frozen=True)
class FeedTrials:
    feeds: tuple[str, ...] = ()
    """With none, all that are installed."""
    batch_size: int = 128
    device: str | None = None
    augment: tuple[str, ...] | None = None
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)
    rounds: int = 1

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, (DATALOADER, *FEEDS))
        require_range("--batch-size", self.batch_size, 1, MAX_BATCH_SIZE)
        require_range("--rounds", self.rounds, 1, 1000)
        TrainSettings(augment=self.augment or ())
