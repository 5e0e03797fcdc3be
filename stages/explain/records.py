"""The records that `pipe explain` returns. docs/schema.json gives each field's unit."""

import math
from dataclasses import dataclass
from typing import Annotated

from pipeline.schema_hints import AddedLater

_MAX_DB = 120.0


def decibels(signal: float, noise: float) -> float:
    """Return the signal-to-noise ratio of two energies, clamped so that it is always finite."""
    if not math.isfinite(noise):
        return -_MAX_DB
    if noise == 0:
        return _MAX_DB
    ratio = max(signal, 1e-300) / max(noise, 1e-300)
    return max(-_MAX_DB, min(10 * math.log10(ratio), _MAX_DB))


@dataclass(frozen=True)
class Step:
    """One change, measured against the step before it."""

    name: str
    change: str
    top1: float | None = None
    top1_change: float | None = None
    significant: bool = False
    labels_changed: int | None = None
    divergence: float | None = None
    not_finite: int = 0
    reason: str | None = None
    """Why it could not be run."""
    failed_check: Annotated[bool, AddedLater] = False
    """Whether that is because its file failed the check against the reference."""
    map: Annotated[float | None, AddedLater] = None
    """For a multi-label model, in place of top1."""
    map_change: Annotated[float | None, AddedLater] = None

    @property
    def accuracy(self) -> float | None:
        return self.top1 if self.map is None else self.map

    @property
    def accuracy_change(self) -> float | None:
        return self.top1_change if self.map_change is None else self.map_change

    @property
    def metric(self) -> str:
        return "top-1" if self.map is None else "mAP"

    def severity(self) -> tuple[bool, bool, bool, float]:
        """Return a sort key under which the step that did the most damage is the largest."""
        # A step that undoes an earlier one's damage diverges just as much, but is not the cause.
        is_gain = self.significant and (self.accuracy_change or 0) > 0
        # A student that errs on other images diverges far more than int8, and may still lose nothing.
        is_loss = self.significant and (self.accuracy_change or 0) < 0
        return self.not_finite > 0, is_loss, not is_gain, self.divergence or 0


@dataclass(frozen=True)
class LayerNoise:
    """The rounding noise of one layer in a reduced precision."""

    name: str
    own_snr_db: float
    """The signal-to-noise ratio of this layer's own rounding."""
    total_snr_db: float
    """That of its output, with the rounding of all earlier layers too."""
    fault: str | None
    keep_float: list[str]
    """The layers to name in --keep-float to remove this rounding."""
    clipped: float | None = None
    peak: float | None = None


@dataclass(frozen=True)
class PreprocessingTrial:
    """How an alternative preprocessing did on the test images."""

    name: str
    flags: str
    images: int
    top1: float | None
    loss_ratio: float
    """Its cross-entropy divided by that of the bundle's preprocessing."""
    published: bool
    """Whether it is the preprocessing that was published with the weights."""
    likely: bool
    """Whether it fits the labels well enough to be the right one."""
    map: Annotated[float | None, AddedLater] = None
    """For a multi-label model, in place of top1."""

    @property
    def accuracy(self) -> float:
        return self.top1 or self.map or 0.0
