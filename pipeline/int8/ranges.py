"""The grid of 256 levels that an activation is rounded to."""

from dataclasses import dataclass

import numpy as np

from pipeline.images.preprocessing import Floats
from pipeline.int8.observe import Activation

_FRACTIONS = np.geomspace(1, 0.1, 25)
_PERCENTILE = 99.9
# Only each image's extremes are kept. Where one is clipped so are its neighbours, and all in one
# direction, while errors of rounding average out in the layers that follow.
_CLIPPED_PER_EXTREME = 30
_NARROWEST = 1e-8


@dataclass(frozen=True)
class QuantParams:
    scale: float
    zero_point: int
    signed: bool

    @classmethod
    def spanning(cls, low: float, high: float, *, signed: bool) -> "QuantParams":
        low, high = min(low, 0), max(high, 0)
        if signed:
            return cls(max(-low, high, _NARROWEST) / 127, 0, signed)
        scale = max(high - low, _NARROWEST) / 255
        return cls(scale, round(-low / scale), signed)

    @property
    def ends(self) -> tuple[float, float]:
        lowest = -128 if self.signed else -self.zero_point
        return lowest * self.scale, (lowest + 255) * self.scale

    def rounded(self, values: Floats) -> Floats:
        return np.asarray(np.clip(np.rint(values / self.scale) * self.scale, *self.ends))


def choose(
    activation: Activation, method: str, weights: Floats, *, signed: bool, floor: float
) -> QuantParams:
    """`weights` says how much an error in each channel matters. What reads it ignores all below `floor`."""
    lows, highs = np.maximum(activation.lows, np.float32(floor)), activation.highs
    low, high = float(lows.min()), float(highs.max())
    if method == "percentile":
        low, high = float(np.percentile(lows, 100 - _PERCENTILE)), float(np.percentile(highs, _PERCENTILE))
    if method != "mse":
        return QuantParams.spanning(low, high, signed=signed)

    rounded = len(highs) * activation.places * float((activation.samples != 0).mean(axis=0) @ weights)
    copies = min(_CLIPPED_PER_EXTREME, activation.places)

    def clipping(extremes: Floats, end: float) -> list[float]:
        rows, columns = np.nonzero(extremes > end * _FRACTIONS[-1])
        values, counts = extremes[rows, columns], copies * weights[columns]
        return [float(np.maximum(values - end * fraction, 0) ** 2 @ counts) for fraction in _FRACTIONS]

    low, high = min(low, 0), max(high, 0)
    if signed:
        low, high = -max(-low, high), max(-low, high)
    steps = (high * _FRACTIONS - low * _FRACTIONS[:, None]) / 255
    errors = np.add.outer(clipping(-lows, -low), clipping(highs, high)) + rounded * steps**2 / 12
    below, above = (
        (np.diag(errors).argmin(),) * 2 if signed else np.unravel_index(errors.argmin(), errors.shape)
    )
    return QuantParams.spanning(
        low * float(_FRACTIONS[below]), high * float(_FRACTIONS[above]), signed=signed
    )
