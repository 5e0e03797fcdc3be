"""Times the phases of training steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.training.loop import PHASES


class PhaseClock:
    """Sums the time of each phase.

    On CUDA it uses CUDA events, so that the host need not synchronize after each phase. A phase then lasts
    until the GPU has done its work, and `data` counts only while the GPU waits for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._queued: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._on_gpu:
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._queued.append((name, start, end))
        else:
            started = time.perf_counter()
            yield
            self._seconds[name] += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        """Return the seconds of each phase since the last call."""
        for name, start, end in self._queued:
            end.synchronize()
            self._seconds[name] += start.elapsed_time(end) / 1000
        seconds = self._seconds
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._queued = []
        return seconds
