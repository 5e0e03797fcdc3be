"""Ratios of speeds. Each round is one sample, because the batches within a round are not independent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.measure.paired import ALPHA


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float | None, float | None]:
    """Return the geometric mean ratio of rates from the same rounds, and the ends of its 95% interval."""
    logs = log_ratios(ours, theirs)
    if len(logs) < 2:
        return math.exp(logs[0]), None, None
    half_width = t_critical_value(len(logs) - 1, ALPHA / 2) * logs.std(ddof=1) / math.sqrt(len(logs))
    return math.exp(logs.mean()), math.exp(logs.mean() - half_width), math.exp(logs.mean() + half_width)


def speedup(ours: Sequence[float], theirs: Sequence[float], against: str) -> dict[str, Any]:
    ratio, low, high = paired_ratio(ours, theirs)
    return {"against": against, "ratio": ratio, "interval": None if low is None else [low, high]}


def are_tied(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether the difference in speed is not significant. With only one round, it is always a tie."""
    _, low, high = paired_ratio(ours, theirs)
    return low is None or high is None or low <= 1 <= high


def spread(rates: Sequence[float]) -> float:
    """Return the standard deviation from round to round, as a share of the rate."""
    return float(np.log(rates).std(ddof=1)) if len(rates) > 1 else 0.0


def log_ratios(ours: Sequence[float], theirs: Sequence[float]) -> NDArray[np.float64]:
    """Return the log of the ratio in each round that both have."""
    count = min(len(ours), len(theirs))
    return np.log(np.divide(ours[:count], theirs[:count]))


def t_critical_value(degrees: float, tail: float) -> float:
    """Return the critical value of Student's t distribution for this upper tail."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - tail))
