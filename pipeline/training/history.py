"""What each epoch measured, which was best, and when to stop."""

from dataclasses import dataclass, field

from pipeline.training.settings import TrainSettings


@dataclass(frozen=True)
class Epoch:
    epoch: int
    lr: float
    train_loss: float
    train_top1: float | None
    train_top5: float | None
    val_loss: float
    val_top1: float | None
    val_top5: float | None
    val_balanced_top1: float | None
    images_per_s: float
    data_ms: float
    step_ms: float


@dataclass
class RunningMetrics:
    """Sums over the steps of an epoch so far, and over all ranks."""

    steps: int = 0
    images: float = 0
    loss: float = 0
    top1: float = 0
    top5: float = 0
    data_seconds: float = 0
    """Spent waiting for the feed."""
    seconds: float = 0

    @property
    def data_ms(self) -> float:
        return 1000 * self.data_seconds / self.steps

    @property
    def step_ms(self) -> float:
        return 1000 * self.seconds / self.steps


@dataclass
class TrainState:
    """How far a run has come."""

    epochs_done: int = 0
    tally: RunningMetrics = field(default_factory=RunningMetrics)
    history: list[Epoch] = field(default_factory=list)

    @property
    def best(self) -> Epoch | None:
        """A tie goes to the later epoch, as its rate has fallen further."""
        return max(reversed(self.history), key=_merit, default=None)

    @property
    def is_at_best(self) -> bool:
        """Whether the model holds the best epoch's weights just now."""
        return self.best is not None and self.best.epoch == self.epochs_done and not self.tally.steps

    def has_stalled(self, settings: TrainSettings) -> bool:
        last_gain = max(self.history, key=_merit).epoch if self.history else self.epochs_done
        return 0 < settings.patience <= self.epochs_done - last_gain

    def is_finished(self, settings: TrainSettings) -> bool:
        return self.epochs_done >= settings.epochs or self.has_stalled(settings)


def _merit(epoch: Epoch) -> float:
    if epoch.val_balanced_top1 is None:  # there are no labels
        return -epoch.val_loss
    return round(epoch.val_balanced_top1, 12)  # equal means of recalls may differ in their last bit
