"""The one measuring loop, and what is made of its samples."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Span:
    """How long to go on: until both the calls are made and the seconds have passed."""

    calls: int
    seconds: float = 0.0


def time_calls(work: Callable[[], object], span: Span) -> list[float]:
    """The seconds that each call took. `work` must not return before its device has finished."""
    durations: list[float] = []
    deadline = time.perf_counter() + span.seconds
    while len(durations) < span.calls or time.perf_counter() < deadline:
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return durations


def percentiles_ms(durations: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(durations, rank)) * 1000 for rank in (50, 90, 99)}


def samples_ms(durations: Sequence[float], most: int) -> list[float]:
    """In order of size. Of more than `most`, evenly spaced ones, with the least and the greatest."""
    picks = np.linspace(0, len(durations) - 1, min(most, len(durations))).round().astype(int)
    return [float(f"{1000 * each:.4g}") for each in np.sort(durations)[picks]]


def rate(items_per_call: int, durations: Sequence[float]) -> float:
    return items_per_call * len(durations) / sum(durations)
