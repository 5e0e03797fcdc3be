"""Reads files in a pool of threads, so that the thread that drives the GPU never waits for a disk."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

from pipeline.data.dataset import Indices

T = TypeVar("T")

# They mostly wait, so their number follows a network file system's latency, and not the number of CPUs.
_THREADS = 32
_JOBS_PER_BATCH = 16
_BATCHES_AHEAD = 2


class ReadAhead(Generic[T]):
    def __init__(self, read: Callable[[int], T], batches: Sequence[Indices]) -> None:
        """`read` is called once for each index of each batch, from any thread."""
        self._read = read
        self._batches = batches
        self._pool = ThreadPoolExecutor(_THREADS)
        self._jobs: dict[int, list[Future[list[T]]]] = {}

    def take(self, number: int) -> list[T]:
        """Return what was read for this batch, and start on the next ones."""
        for upcoming in range(number, min(number + _BATCHES_AHEAD + 1, len(self._batches))):
            if upcoming not in self._jobs:
                self._jobs[upcoming] = self._start(self._batches[upcoming].tolist())
        return [content for job in self._jobs.pop(number) for content in job.result()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, indices: list[int]) -> list[Future[list[T]]]:
        per_job = math.ceil(len(indices) / _JOBS_PER_BATCH)
        parts = (indices[start : start + per_job] for start in range(0, len(indices), per_job))
        return [self._pool.submit(self._read_all, part) for part in parts]

    def _read_all(self, indices: list[int]) -> list[T]:
        return [self._read(index) for index in indices]
