"""Whether a faster form of a model keeps its share of the top-1, judged by its outputs beside fp32's.

On a few hundred images, counting right answers cannot tell 99% from 97%. But only an image whose top
label changes can cost anything, and fp32's own probabilities say how much it is likely to cost.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import log_softmax, mean_kl_divergence

DEFAULT_BUDGET = 0.99
"""MLPerf's rule."""
_ONE_SIDED_95 = 1.645
# With no labels to show otherwise, a model that hedges is taken to be right this often. Read as they
# are, its flat probabilities would make every change of label look free.
_LEAST_CONFIDENCE = 0.75
_LARGEST_DIVERGENCE = 1e9

BudgetStatus = Literal["met", "unclear", "missed"]


@dataclass(frozen=True)
class AccuracyEstimate:
    images: int
    divergence: float
    """The mean Kullback-Leibler divergence from fp32's probabilities. It ranks candidates."""
    agreement: float
    kept: float
    """The share of fp32's top-1 that it is expected to keep."""
    kept_at_most: float
    """At 95% confidence, by that estimate or by the labels, whichever says less."""

    def standing(self, budget: float) -> BudgetStatus:
        return "missed" if self.kept_at_most < budget else "met" if self.kept >= budget else "unclear"

    def to_json(self, budget: float) -> dict[str, Any]:
        return asdict(self) | {"keep_accuracy": budget, "standing": self.standing(budget)}


class AccuracyEstimator:
    def __init__(self, reference: Floats, targets: Indices | None = None) -> None:
        self._targets, self._labels = targets, reference.argmax(axis=1)
        if targets is None:
            confidence = max(_confidence(reference), _LEAST_CONFIDENCE)
        else:
            confidence = (int((self._labels == targets).sum()) + 1) / (len(targets) + 2)
        self._chances = np.exp(log_softmax(reference * _sharpness(reference, confidence)))
        self._reference = reference

    def divergence(self, logits: Floats) -> float:
        """`logits` may be for the leading images only."""
        if not np.isfinite(logits).all():
            return _LARGEST_DIVERGENCE
        return mean_kl_divergence(self._reference[: len(logits)], logits)

    def __call__(self, logits: Floats) -> AccuracyEstimate:
        if not np.isfinite(logits).all():
            return AccuracyEstimate(len(logits), self.divergence(logits), 0.0, 0.0, 0.0)
        labels = logits.argmax(axis=1)
        kept, at_most = _share(self._chances[np.arange(len(labels)), labels], self._chances.max(axis=1))
        if self._targets is not None and (was_right := self._labels == self._targets).any():
            at_most = min(at_most, _share(1.0 * (labels == self._targets), 1.0 * was_right)[1])
        agreement = float(np.mean(labels == self._labels))
        return AccuracyEstimate(len(labels), self.divergence(logits), agreement, min(kept, at_most), at_most)


def _share(after: NDArray[Any], before: NDArray[Any]) -> tuple[float, float]:
    """The ratio of two paired sums, and its upper bound."""
    error = float(np.std(after - before)) * math.sqrt(len(before))
    return float(after.sum() / before.sum()), float((after.sum() + _ONE_SIDED_95 * error) / before.sum())


def _confidence(logits: Floats) -> float:
    return float(np.exp(log_softmax(logits).max(axis=1)).mean())


def _sharpness(logits: Floats, confidence: float) -> np.float32:
    """The factor under which the top probability is `confidence` on average."""
    low, high = -8.0, 8.0
    for _ in range(16):
        middle = (low + high) / 2
        is_enough = _confidence(logits * np.float32(math.exp(middle))) >= confidence
        low, high = (low, middle) if is_enough else (middle, high)
    return np.float32(math.exp(high))
