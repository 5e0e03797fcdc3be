"""The options of `pipe bench-feed`."""

from dataclasses import dataclass

from pipeline.engines.base import MAX_BATCH_SIZE
from pipeline.errors import require_choice, require_range
from pipeline.feeds.registry import FEEDS
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.training.settings import TrainSettings
from stages.common.declarations import section, shared
from stages.common.option_kinds import INTEGER, WORD
from stages.common.options import AUGMENT, BATCH_SIZE, DEVICE, FEED, ROUNDS, TRAINING_DEVICES
from stages.common.preprocess_options import PREPROCESSING

DATALOADER = "dataloader"


@dataclass(frozen=True)
class FeedTrials:
    feeds: tuple[str, ...] = shared(FEED, help="The feeds to time.", shown_default="all that are installed")
    batch_size: int = shared(BATCH_SIZE, kind=INTEGER, default=TrainSettings.batch_size)
    device: str | None = shared(
        DEVICE, kind=WORD, default=None, help="Where the batches are delivered.", choices=TRAINING_DEVICES
    )
    augment: tuple[str, ...] | None = shared(AUGMENT)
    preprocess: PreprocessChanges = section(PreprocessChanges, PREPROCESSING)
    rounds: int = shared(ROUNDS, default=1, help="Interleaved rounds. Two or more give confidence intervals.")

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, (DATALOADER, *FEEDS))
        require_range("--batch-size", self.batch_size, 1, MAX_BATCH_SIZE)
        require_range("--rounds", self.rounds, 1, 1000)
        TrainSettings(augment=self.augment or ())  # validates the augmentations
