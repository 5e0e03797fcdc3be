"""The timing loops, on the host's clock and on a GPU's, and statistics of their samples."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from pipeline import events
from pipeline.system.cuda.driver import Event, Stream


@dataclass(frozen=True)
class Duration:
    """How long to time: at least this many calls, and at least this many seconds."""

    calls: int
    seconds: float = 0.0

    def iterations(self) -> Iterator[int]:
        deadline = time.perf_counter() + self.seconds
        for iteration in count():
            if iteration >= self.calls and time.perf_counter() >= deadline:
                return
            events.heartbeat()
            yield iteration


def time_calls(work: Callable[[], object], duration: Duration) -> list[float]:
    """Return the seconds that each call took. `work` must not return before its device has finished."""
    durations = []
    for _ in duration.iterations():
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return durations


def time_on_streams(enqueues: Mapping[Stream, Callable[[], object]], duration: Duration) -> list[float]:
    """Return the seconds that each call's work took on the GPU, measured with CUDA events.

    As in trtexec, each stream's next call is queued while one runs, so that the GPU never waits for Python.
    """
    idle = [(Event(), Event()) for _ in range(2 * len(enqueues))]
    running: deque[tuple[Event, Event]] = deque()
    durations = []
    for _ in duration.iterations():
        for stream, enqueue in enqueues.items():
            start, end = idle.pop()
            stream.record(start)
            enqueue()
            stream.record(end)
            running.append((start, end))
            if not idle:  # every stream has two calls queued, so wait for the oldest, and reuse its events
                start, end = running.popleft()
                durations.append(end.seconds_since(start))
                idle.append((start, end))
    return durations + [end.seconds_since(start) for start, end in running]


def percentiles_ms(durations: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(durations, rank)) * 1000 for rank in (50, 90, 99)}


def samples_ms(durations: Sequence[float], limit: int) -> list[float]:
    """Return sorted milliseconds: all of them, or `limit` evenly spaced ones that include both extremes."""
    picks = np.linspace(0, len(durations) - 1, min(limit, len(durations))).round().astype(int)
    return [float(f"{1000 * seconds:.4g}") for seconds in np.sort(durations)[picks]]


def rate(items_per_call: int, durations: Sequence[float]) -> float:
    return items_per_call * len(durations) / sum(durations)
