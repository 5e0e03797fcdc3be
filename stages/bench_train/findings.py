"""What `pipe bench-train` is asked, and what it finds."""

from dataclasses import dataclass
from typing import Any

from pipeline.measure import rounds
from stages.bench_train.options import PRELOADED

_MOST_WAITING = 0.2  # of a step. Past it, a free feed would gain a quarter or more


@dataclass
class TrainingRow:
    id: str
    feed: str
    layout: str
    steps: int
    images_per_s: float
    step_ms: float
    """By the wall clock, which is read apart from the phases."""
    phases_ms: dict[str, float]
    rounds: dict[str, list[float]]
    test_images_per_s: float | None = None
    speedup: dict[str, Any] | None = None

    @property
    def waiting(self) -> float:
        return self.phases_ms["data"] / self.step_ms


@dataclass(frozen=True)
class TrainingSpeed:
    workload: dict[str, Any]
    rows: list[TrainingRow]
    bottleneck: str | None
    """`data` or `model`. None if no row had a real feed."""
    sentence: str


def conclude(rows: list[TrainingRow]) -> tuple[str | None, str]:
    """Of the first row that has a real feed."""
    if not (row := next((row for row in rows if row.feed != PRELOADED), None)):
        return (
            None,
            "No data was loaded, so this is the model's own speed. Name --data to see if a feed keeps up.",
        )
    waits = f"a step waits {row.waiting:.0%} of its time for the {row.feed} feed"
    free = next((each for each in rows if (each.feed, each.layout) == (PRELOADED, row.layout)), None)
    # Only a preloaded row shows what decoding costs by taking cores from the model.
    low = rounds.paired_ratio(free.rounds["images_per_s"], row.rounds["images_per_s"])[1] if free else None
    gain = free.images_per_s / row.images_per_s if free else 1 / max(1 - row.waiting, 1e-3)
    if row.waiting > _MOST_WAITING or (low or 0) > 1 / (1 - _MOST_WAITING):
        remedy = "Try a lighter --augment" if row.feed == "memory" else "Try --feed memory, or more --workers"
        return "data", (
            f"The data holds training back: {waits}, and a free one {'makes' if free else 'would make'} it "
            f"{gain:.1f}x as fast. {remedy}; `pipe bench-feed` compares the feeds."
        )
    return (
        "model",
        f"The model holds training back: {waits}. `pipe profile --train` shows which layers cost most.",
    )
