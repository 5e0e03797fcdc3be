"""Chooses the scale and zero point of an activation."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline.images.preprocessing import Floats
from pipeline.int8 import fp8
from pipeline.int8.observe import ActivationStats

_CLIP_FRACTIONS = np.geomspace(1, 0.1, 25)  # of the min-max range: the candidates of the MSE search
_PERCENTILE = 99.9
# Calibration keeps only each image's extremes. Where one is clipped so are its neighbours, all in the same
# direction, whereas rounding errors average out in later layers. So an extreme counts for this many values.
_CLIPPED_PER_EXTREME = 30
_MIN_RANGE = 1e-8


@dataclass(frozen=True)
class QuantParams:
    scale: float
    zero_point: int
    signed: bool
    """Symmetric int8 if true, and otherwise asymmetric uint8."""

    @classmethod
    def from_range(cls, low: float, high: float, *, signed: bool) -> Self:
        low = min(low, 0)
        high = max(high, 0)
        if signed:
            return cls(scale=max(-low, high, _MIN_RANGE) / 127, zero_point=0, signed=True)
        scale = max(high - low, _MIN_RANGE) / 255
        return cls(scale=scale, zero_point=round(-low / scale), signed=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int8 if self.signed else np.uint8)

    def fake_quantize(self, values: Floats) -> Floats:
        """Quantize the values and dequantize them again."""
        lowest = -128 if self.signed else -self.zero_point
        rounded = np.rint(values / self.scale) * self.scale
        return np.asarray(np.clip(rounded, lowest * self.scale, (lowest + 255) * self.scale))


@dataclass(frozen=True)
class Fp8Params(QuantParams):
    @classmethod
    def with_range_of(cls, symmetric: QuantParams) -> Self:
        return cls(scale=symmetric.scale * 127 / fp8.LARGEST, zero_point=0, signed=True)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = fp8.DTYPE
        return dtype

    def fake_quantize(self, values: Floats) -> Floats:
        return np.asarray(fp8.nearest(values / self.scale) * self.scale)


def choose_quant_params(
    stats: ActivationStats, *, method: str, importance: Floats, signed: bool, floor: float
) -> QuantParams:
    """`importance` weighs each channel's error. Values below `floor` can be clipped at no cost."""
    lows = np.maximum(stats.lows, np.float32(floor))
    if method == "mse":
        low, high = _mse_range(stats, lows, importance, signed=signed)
    elif method == "percentile":
        low = float(np.percentile(lows, 100 - _PERCENTILE))
        high = float(np.percentile(stats.highs, _PERCENTILE))
    else:
        low = float(lows.min())
        high = float(stats.highs.max())
    return QuantParams.from_range(low, high, signed=signed)


def _mse_range(
    stats: ActivationStats, lows: Floats, importance: Floats, *, signed: bool
) -> tuple[float, float]:
    """Return the range with the least sum of squared clipping and rounding errors."""
    low = min(float(lows.min()), 0)
    high = max(float(stats.highs.max()), 0)
    if signed:
        high = max(-low, high)
        low = -high

    clip_weights = min(_CLIPPED_PER_EXTREME, stats.positions) * importance
    low_errors = _clipping_errors(-lows, -low, clip_weights)
    high_errors = _clipping_errors(stats.highs, high, clip_weights)
    nonzero_share = (stats.samples != 0).mean(axis=0)  # zeros are quantized exactly
    rounding_weight = len(stats.highs) * stats.positions * float(nonzero_share @ importance)
    scales = (high * _CLIP_FRACTIONS - low * _CLIP_FRACTIONS[:, None]) / 255
    errors = np.add.outer(low_errors, high_errors) + rounding_weight * scales**2 / 12

    if signed:
        low_index = high_index = np.diag(errors).argmin()
    else:
        low_index, high_index = np.unravel_index(errors.argmin(), errors.shape)
    return low * float(_CLIP_FRACTIONS[low_index]), high * float(_CLIP_FRACTIONS[high_index])


def _clipping_errors(maxima: Floats, limit: float, channel_weights: Floats) -> list[float]:
    """Return the weighted squared error of clipping `maxima` at each candidate fraction of `limit`."""
    images, channels = np.nonzero(maxima > limit * _CLIP_FRACTIONS[-1])
    values = maxima[images, channels]
    weights = channel_weights[channels]
    return [float(np.maximum(values - limit * fraction, 0) ** 2 @ weights) for fraction in _CLIP_FRACTIONS]
