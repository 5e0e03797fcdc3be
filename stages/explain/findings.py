"""What `pipe explain` finds. docs/schema.json gives each field's unit."""

import math
from dataclasses import dataclass

_MOST_DB = 120.0


def decibels(signal: float, noise: float) -> float:
    """A ratio of energies, kept finite. Noise that is not finite is as bad as can be."""
    if not math.isfinite(noise):
        return -_MOST_DB
    return (
        max(-_MOST_DB, min(10 * math.log10(max(signal, 1e-300) / max(noise, 1e-300)), _MOST_DB))
        if noise
        else _MOST_DB
    )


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

    def harm(self) -> tuple[bool, bool, float]:
        """A step that undoes an earlier one's damage moves the outputs as far, and is not to blame."""
        is_gain = self.significant and (self.top1_change or 0) > 0
        return self.not_finite > 0, not is_gain, self.divergence or 0


@dataclass(frozen=True)
class Layer:
    name: str
    own_snr_db: float
    """Of the rounding that is done here."""
    total_snr_db: float
    """Of its output, after all the rounding up to here."""
    fault: str | None
    keep_float: list[str]
    """What must stay in float for this rounding to go."""
    clipped: float | None = None
    peak: float | None = None


@dataclass(frozen=True)
class Suspect:
    name: str
    flags: str
    images: int
    top1: float
    loss_ratio: float
    published: bool
    likely: bool
