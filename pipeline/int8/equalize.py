"""Evens out the channels of activations, which share one grid, by moving their spread into the weights."""

import numpy as np

from pipeline.images.preprocessing import Floats
from pipeline.int8.observe import Activation

# A channel that was quiet on the calibration images may not be on others, so none is raised all the way.
_STRENGTH = 0.65
_QUIETEST = 0.02


def divisors(activations: list[Activation]) -> Floats:
    """What each channel of a strand with these activations is divided by."""
    peaks = np.array([np.maximum(each.highs, -each.lows).max(axis=0) for each in activations])
    shares = (peaks / np.maximum(peaks.max(axis=1, keepdims=True), 1e-20)).max(axis=0)
    return np.asarray(np.maximum(shares, _QUIETEST) ** _STRENGTH, np.float32)
