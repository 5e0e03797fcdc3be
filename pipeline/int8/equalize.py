"""Channel equalization.

All channels of an activation share one scale, so the small ones lose precision. Weights have a scale per
channel. Equalization therefore moves the spread between channels out of the activations, into the weights.
"""

import numpy as np

from pipeline.images.preprocessing import Floats
from pipeline.int8.observe import ActivationStats

# A channel that is small on the calibration images may be larger on others, so none is raised all the way.
_STRENGTH = 0.65
_MIN_RELATIVE_PEAK = 0.02


def channel_divisors(activations: list[ActivationStats]) -> Floats:
    """Return what each channel is divided by, given the statistics of a channel group's tensors."""
    peaks = np.array([np.maximum(stats.highs, -stats.lows).max(axis=0) for stats in activations])
    tensor_peaks = np.maximum(peaks.max(axis=1, keepdims=True), 1e-20)
    relative_peaks = (peaks / tensor_peaks).max(axis=0)
    return np.asarray(np.maximum(relative_peaks, _MIN_RELATIVE_PEAK) ** _STRENGTH, np.float32)
