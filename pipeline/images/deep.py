"""Deep images, which hold 16-bit or 32-bit integers or floats: their conversion to bytes, and their range."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.images.preprocessing import Pixels, ValueRange

DeepValues = NDArray[Any]
"""An image's values as its file holds them: height x width, or height x width x 3."""

_SAMPLED_VALUES = 16384
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_NO_DATA = (-32768, -9999)  # what scanners and maps fill their margins with
_NO_DATA_MAGNITUDE = 1e30
_MAX_FLAT_LEVELS = 16  # what is left of 12 bits that are read as 16


class ImageSample(NamedTuple):
    values: DeepValues
    """Some of an image's values, without those that stand for missing data."""
    default_range: ValueRange
    """The range by which a model that has none scales this image."""


def to_bytes(values: DeepValues, value_range: ValueRange | None) -> Pixels:
    """Map the range to 0..255, and clip what lies outside it. NaN becomes black."""
    with np.errstate(over="ignore"):
        if value_range:
            low, high = value_range
            levels = (values.astype(np.float64) - low) * (255 / (high - low))
        elif values.dtype.kind == "f":
            levels = values * (255 / _default_range(values)[1])
        else:
            levels = values.clip(0, 65535) >> 8
    pixels: Pixels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
    return pixels


def _default_range(values: DeepValues) -> ValueRange:
    if values.dtype.kind != "f":
        return 0, 65535
    return (0, 255) if (values > 1).any() else (0, 1)


def sample_values(values: DeepValues) -> ImageSample:
    sample = values.ravel()
    if sample.size > _SAMPLED_VALUES:
        sample = sample[np.random.default_rng(0).integers(sample.size, size=_SAMPLED_VALUES)]
    sample = sample.astype(np.float64)
    is_measured = (np.abs(sample) < _NO_DATA_MAGNITUDE) & ~np.isin(sample, _NO_DATA)
    return ImageSample(sample[is_measured], _default_range(values))


def choose_range(samples: Iterable[ImageSample]) -> ValueRange | None:
    """Return a range that holds the sampled values but for outliers, or None if they are all alike."""
    values = np.concatenate([np.empty(0), *(sample.values for sample in samples)])
    if not values.size or values.min() == values.max():
        return None
    first, last = np.percentile(values, (1, 99))
    spread = last - first
    if spread:  # hot and dead pixels lie far outside the rest
        values = values[(values >= first - spread) & (values <= last + spread)]
    low = float(values.min())
    high = float(values.max())
    for full_scale in _FULL_SCALES:
        if low >= 0 and high <= full_scale and high - low >= full_scale / 2:
            return 0.0, float(full_scale)
    decimals = 2 - math.floor(math.log10(high - low))
    step = 10.0**-decimals
    return round(math.floor(low / step) * step, decimals), round(math.ceil(high / step) * step, decimals)


def loses_contrast(sample: ImageSample, value_range: ValueRange | None) -> bool:
    """Whether the image comes out flat, or mostly clipped."""
    # Each value counts once, so that a plain background is neither flat nor clipped.
    distinct = np.unique(sample.values)
    if len(distinct) < 2:
        return False
    low, high = value_range or sample.default_range
    is_clipped = np.mean((distinct < low) | (distinct > high)) > 0.5
    first, last = np.percentile(distinct, (1, 99))  # without hot pixels
    is_flat = (last - first) * 255 / (high - low) < _MAX_FLAT_LEVELS
    return bool(is_clipped or is_flat)
