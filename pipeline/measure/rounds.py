"""Ratios of speeds. A round is one sample, since the batches within it share the machine's mood."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.measure.paired import ALPHA


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float | None, float | None]:
    """Of rates from the same interleaved rounds: the geometric mean ratio, and its 95% interval."""
    logs = log_ratios(ours, theirs)
    if len(logs) < 2:
        return math.exp(logs[0]), None, None
    reach = student(len(logs) - 1, ALPHA / 2) * logs.std(ddof=1) / math.sqrt(len(logs))
    return math.exp(logs.mean()), math.exp(logs.mean() - reach), math.exp(logs.mean() + reach)


def speedup(ours: Sequence[float], theirs: Sequence[float], against: str) -> dict[str, Any]:
    ratio, low, high = paired_ratio(ours, theirs)
    return {"against": against, "ratio": ratio, "interval": None if low is None else [low, high]}


def are_tied(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    _, low, high = paired_ratio(ours, theirs)
    return low is None or high is None or low <= 1 <= high


def spread(rates: Sequence[float]) -> float:
    """The standard deviation from round to round, as a share of the rate."""
    return float(np.log(rates).std(ddof=1)) if len(rates) > 1 else 0.0


def log_ratios(ours: Sequence[float], theirs: Sequence[float]) -> NDArray[np.float64]:
    """Round by round, for as many as both have."""
    count = min(len(ours), len(theirs))
    return np.log(np.divide(ours[:count], theirs[:count]))


def student(degrees: float, tail: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - tail))
