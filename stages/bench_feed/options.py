"""The options of `pipe bench-feed`."""

from dataclasses import dataclass

from pipeline.engines.base import MAX_BATCH_SIZE
from pipeline.errors import BadInput, require_choice, require_range
from pipeline.feeds.registry import FEEDS
from pipeline.images import augmentation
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
    augment: tuple[str, ...] | None = shared(AUGMENT, choices=(*augmentation.KINDS, augmentation.NONE))
    preprocess: PreprocessChanges = section(PreprocessChanges, PREPROCESSING)
    rounds: int = shared(ROUNDS, default=1, help="Interleaved rounds. Two or more give confidence intervals.")

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, (DATALOADER, *FEEDS))
        require_range("--batch-size", self.batch_size, 1, MAX_BATCH_SIZE)
        require_range("--rounds", self.rounds, 1, 1000)
        settings = TrainSettings(augment=self.augment or ())  # validates the augmentations
        if settings.batch_augment:
            raise BadInput(
                f"{settings.batch_augment[0]} is part of the training step, and not of a feed. "
                "Time it with `pipe bench-train`."
            )
