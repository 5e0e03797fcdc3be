"""How a model's confidence relates to its accuracy, as curves of fractions."""

import numpy as np

from pipeline.measure.confidence import Confidences
from pipeline.measure.paired import CorrectMask

_BINS = 10
_MIN_IMAGES_IN_BIN = 20
_COVERAGE_POINTS = 50

Curve = list[tuple[float, float]]


def by_confidence(confidences: Confidences, is_right: CorrectMask) -> Curve:
    """Return the mean confidence and the accuracy, in bins of equally many images."""
    bin_count = int(np.clip(len(confidences) // _MIN_IMAGES_IN_BIN, 1, _BINS))
    bins = np.array_split(np.argsort(confidences, kind="stable"), bin_count)
    return [(float(confidences[part].mean()), float(is_right[part].mean())) for part in bins]


def by_coverage(confidences: Confidences, is_right: CorrectMask, images: int) -> Curve:
    """Return the share of `images` that each threshold accepts, and the accuracy of those."""
    hits = np.cumsum(is_right[np.argsort(-confidences, kind="stable")])
    counts = np.unique(np.ceil(np.linspace(0, len(hits), _COVERAGE_POINTS + 1)).astype(int))
    return [(float(count / images), float(hits[count - 1] / count)) for count in counts if count]
