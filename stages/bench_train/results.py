"""The results of `pipe bench-train`, and the bottleneck that they show."""

from dataclasses import dataclass
from typing import Any

from pipeline.measure import rounds
from stages.bench_train.options import PRELOADED

_MAX_DATA_SHARE = 0.2  # of a step's time. Above it, preloaded data would be at least 1.25 times as fast


@dataclass
class TrainingRow:
    id: str
    feed: str
    layout: str
    steps: int
    images_per_s: float
    step_ms: float
    """Wall-clock time, measured independently of the phases."""
    phases_ms: dict[str, float]
    rounds: dict[str, list[float]]
    test_images_per_s: float | None = None
    speedup: dict[str, Any] | None = None

    @property
    def data_share(self) -> float:
        """The fraction of a step that is spent waiting for data."""
        return self.phases_ms["data"] / self.step_ms


@dataclass(frozen=True)
class TrainingSpeed:
    workload: dict[str, Any]
    rows: list[TrainingRow]
    bottleneck: str | None
    """`data` or `model`. None if no row had a real feed."""
    sentence: str


def find_bottleneck(rows: list[TrainingRow]) -> tuple[str | None, str]:
    """Return the bottleneck of the first row that has a real feed, and a sentence that explains it."""
    row = next((row for row in rows if row.feed != PRELOADED), None)
    if row is None:
        return None, "No data was loaded, so this is the model's own speed. Add --data to time a feed too."

    is_data_bound = row.data_share > _MAX_DATA_SHARE
    preloaded = next(
        (other for other in rows if other.feed == PRELOADED and other.layout == row.layout), None
    )
    if preloaded is None:
        gain = f"would be {1 / max(1 - row.data_share, 1e-3):.1f}x"
    else:
        gain = f"is {preloaded.images_per_s / row.images_per_s:.1f}x"
        # Decoding also takes cores from the model, which only the comparison with a preloaded row shows.
        lower_bound = rounds.paired_ratio(preloaded.rounds["images_per_s"], row.rounds["images_per_s"])[1]
        if lower_bound is not None and lower_bound > 1 / (1 - _MAX_DATA_SHARE):
            is_data_bound = True

    waiting = f"a step waits {row.data_share:.0%} of its time for the {row.feed} feed"
    augment_share = row.phases_ms.get("augment", 0) / row.step_ms
    if not is_data_bound and augment_share > _MAX_DATA_SHARE:
        return "data", (
            f"Augmentation is the bottleneck: {waiting}, and spends {augment_share:.0%} on randaugment, "
            "mixup or cutmix. Try a lighter --augment."
        )
    if not is_data_bound:
        return (
            "model",
            f"The model is the bottleneck: {waiting}. `pipe profile --train` shows the slowest layers.",
        )
    remedy = "Try a lighter --augment" if row.feed == "memory" else "Try --feed memory, or more --workers"
    return "data", (
        f"The data is the bottleneck: {waiting}, and with preloaded data training {gain} as fast. {remedy}; "
        "`pipe bench-feed` compares the feeds."
    )
