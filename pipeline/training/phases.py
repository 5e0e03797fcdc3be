"""Where the time of training steps goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.training.loop import PHASES


class PhaseClock:
    """On CUDA it reads the GPU's own events, so that the host need not wait after each phase.

    There a phase lasts until the GPU has done its work, and `data` counts only while the GPU waits for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._queued: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._queued.append((name, start, end))
        else:
            started = time.perf_counter()
            yield
            self._seconds[name] += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        """The seconds of each phase since the last reading."""
        for name, start, end in self._queued:
            end.synchronize()
            self._seconds[name] += start.elapsed_time(end) / 1000
        seconds, self._seconds, self._queued = self._seconds, dict.fromkeys(PHASES, 0.0), []
        return seconds
