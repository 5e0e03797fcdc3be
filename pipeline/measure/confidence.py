"""Calibrating a model's confidence, and finding the confidence above which its answers can be trusted.

SciPy is imported where it is used, because it would slow down `pipe --help`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import log_softmax
from pipeline.measure.paired import ALPHA, CorrectMask

Confidences = NDArray[np.float64]

_TEMPERATURES = (0.05, 20.0)


class NotAccurateEnough(NamedTuple):
    """The most promising threshold accepts this many images, and too many of them are wrong."""

    accepted: int
    wrong: int


def fit_temperature(logits: Floats, targets: Indices) -> float:
    """Return the divisor of the logits that gives the lowest cross-entropy (Guo et al., 2017).

    The labels are smoothed by one image's worth, as Platt does. Otherwise a set with no mistake would drive
    every confidence to 1.
    """
    from scipy import optimize

    smoothing = 1 / (len(targets) + 2)
    images = np.arange(len(targets))
    rivals = np.where(np.arange(logits.shape[1]) == targets[:, None], -np.inf, logits).argmax(axis=1)

    def loss(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits / np.float32(math.exp(log_temperature)))
        of_labels = log_probabilities[images, targets].mean()
        of_rivals = log_probabilities[images, rivals].mean()
        return float(-(1 - smoothing) * of_labels - smoothing * of_rivals)

    best = optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded")
    return math.exp(best.x)


def images_needed(min_accuracy: float) -> int:
    """Return the fewest accepted images that can show this accuracy. All of them must then be right."""
    return math.ceil(math.log(ALPHA) / math.log(min_accuracy))


def lowest_threshold(
    confidences: Confidences, is_right: CorrectMask, min_accuracy: float
) -> float | NotAccurateEnough:
    """Return the lowest confidence from which on the answers are this accurate, at 95% confidence.

    Trying every threshold and keeping the best would break that promise. So they are tested in a fixed
    order, each by an exact binomial test, and the first failure ends the search ("Learn then Test",
    Angelopoulos et al., 2021). The order starts where the confidences alone make a pass likeliest.
    """
    from scipy import stats

    assert len(confidences) >= images_needed(min_accuracy)
    order = np.argsort(-confidences, kind="stable")
    ranked = confidences[order]
    counts = np.flatnonzero(np.append(ranked[:-1] > ranked[1:], True)) + 1  # a threshold splits no tie
    allowed = _errors_allowed(counts, min_accuracy)
    errors = np.cumsum(~is_right[order])[counts - 1]
    # A model's surest answers are wrong more often than it says, if only through wrong labels.
    expected_errors = np.cumsum(np.maximum(1 - ranked, (1 - min_accuracy) / 4))[counts - 1]
    chances = np.where(allowed >= 0, stats.poisson.cdf(allowed, expected_errors), -1)
    start = int(chances.argmax())
    failures = start + np.flatnonzero(errors[start:] > allowed[start:])
    end = failures[0] if len(failures) else len(counts)
    if end == start:
        return NotAccurateEnough(int(counts[start]), int(errors[start]))
    return float(ranked[counts[end - 1] - 1])


def is_refuted(accepted: int, wrong: int, min_accuracy: float) -> bool:
    """Whether so many mistakes show, at 95% confidence, that the accuracy is lower."""
    from scipy import stats

    return bool(stats.binom.sf(wrong - 1, accepted, 1 - min_accuracy) < ALPHA)


def _errors_allowed(counts: Indices, min_accuracy: float) -> NDArray[np.float64]:
    """Return the most mistakes with which so many answers still show the accuracy, or -1 if none do."""
    from scipy import stats

    first_likely: NDArray[np.float64] = stats.binom.ppf(ALPHA, counts, 1 - min_accuracy)
    return first_likely - 1
