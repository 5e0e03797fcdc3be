"""The one measuring loop, and what is made of its samples."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from pipeline import events
from pipeline.system.cuda.driver import Event, Stream


@dataclass(frozen=True)
class Duration:
    """How long to go on: until both the calls are made and the seconds have passed."""

    calls: int
    seconds: float = 0.0

    def turns(self) -> Iterator[int]:
        deadline = time.perf_counter() + self.seconds
        for turn in count():
            if turn >= self.calls and time.perf_counter() >= deadline:
                return
            events.heartbeat()
            yield turn


def time_calls(work: Callable[[], object], span: Duration) -> list[float]:
    """The seconds that each call took. `work` must not return before its device has finished."""
    durations = []
    for _ in span.turns():
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return durations


def time_on_stream(enqueue: Callable[[], object], stream: Stream, span: Duration) -> list[float]:
    """The seconds that each call's work took on the GPU, by its own events.

    As in trtexec, the next call is queued while one runs, so that the GPU never waits for Python.
    """
    idle = [(Event(), Event()) for _ in range(2)]
    running: deque[tuple[Event, Event]] = deque()
    durations = []
    for _ in span.turns():
        start, end = idle.pop()
        stream.record(start)
        enqueue()
        stream.record(end)
        running.append((start, end))
        if not idle:
            idle.append(running.popleft())
            durations.append(idle[0][1].seconds_since(idle[0][0]))
    return durations + [end.seconds_since(start) for start, end in running]


def percentiles_ms(durations: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(durations, rank)) * 1000 for rank in (50, 90, 99)}


def samples_ms(durations: Sequence[float], most: int) -> list[float]:
    """In order of size. Of more than `most`, evenly spaced ones, with the least and the greatest."""
    picks = np.linspace(0, len(durations) - 1, min(most, len(durations))).round().astype(int)
    return [float(f"{1000 * each:.4g}") for each in np.sort(durations)[picks]]


def rate(items_per_call: int, durations: Sequence[float]) -> float:
    return items_per_call * len(durations) / sum(durations)
