"""An image's top labels."""

from dataclasses import dataclass

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import require_finite
from pipeline.tasks.registry import prediction_task


@dataclass(frozen=True)
class Guess:
    """One class and the model's probability for it."""

    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    """The most probable class first. Empty if there is an `error`."""
    error: str | None = None

    @property
    def label(self) -> str:
        return self.top[0].label

    @property
    def probability(self) -> float:
        return self.top[0].probability


def top_classes(bundle: Bundle, logits: Floats, count: int) -> list[Guess]:
    """Return the `count` most probable classes for one image's logits."""
    require_finite(logits)
    (probabilities,) = prediction_task(bundle.manifest).probabilities(logits[None])
    ranked = np.argsort(-probabilities, kind="stable")[:count].tolist()
    return [Guess(index, bundle.label(index), float(probabilities[index])) for index in ranked]
