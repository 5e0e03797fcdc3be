"""Keeps a device busy: with parallel streams on a CPU, and with the next batch already queued on a GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.engines.base import RunConfig, Runner
from pipeline.engines.on_cuda import CudaRunner
from pipeline.engines.registry import ENGINES
from pipeline.feeds.base import Batch, Feed, Images
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats
from pipeline.measure import clock
from pipeline.measure.clock import Duration

_WAITING_PER_STREAM = 3
_COPIES = Duration(calls=20)


class Streams:
    """With one stream, all runs on the caller's thread, to which a GPU's context is bound."""

    def __init__(self, config: RunConfig, bundle: Bundle, artifact: Path) -> None:
        self._config, self._preprocess = config, bundle.preprocess
        first = ENGINES[config.engine].open(config, bundle, artifact)
        self.options = first.options | {"streams": config.streams, "input_type": config.input_type}
        self._runners = [first, *(first.clone() for _ in range(config.streams - 1))]
        self._pool = ThreadPoolExecutor(config.streams) if config.streams > 1 else None
        self._idle: SimpleQueue[Runner] = SimpleQueue()
        for runner in self._runners:
            self._idle.put(runner)

    @property
    def first_runner(self) -> Runner:
        return self._runners[0]

    def feed(self, name: str, images: Dataset, workers: int | None = None) -> Feed:
        """One that gives batches of the size and type that these streams take, on their device."""
        config = self._config
        return open_feed(
            name, images, self._preprocess, config.batch_size, config.device, workers, config.input_type
        )

    def put(self, images: Images) -> None:
        for runner in self._runners:
            runner.put(images)

    def time(self, span: Duration) -> list[float]:
        """The seconds of each run of the batch that was put, on all streams at once."""
        if isinstance(first := self._runners[0], CudaRunner):
            return clock.time_on_stream(first.enqueue, first.stream, span)
        each = (self._pool.map if self._pool else map)(
            lambda one: clock.time_calls(one.run, span), self._runners
        )
        return [duration for durations in each for duration in durations]

    def time_copies(self) -> dict[str, list[float]]:
        """The seconds of a batch's copies to and from a GPU, where they can be timed apart."""
        if not isinstance(first := self._runners[0], CudaRunner):
            return {}
        return {
            way: clock.time_on_stream(copy, first.stream, _COPIES) for way, copy in first.copies().items()
        }

    def infer(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Floats]]:
        """Each batch with its logits, in order. A batch goes to whichever stream is free."""
        depth = _WAITING_PER_STREAM * len(self._runners) if self._pool else self._runners[0].depth
        pending: deque[tuple[Batch, Callable[[], Floats]]] = deque()

        def oldest() -> tuple[Batch, Floats]:
            batch, collect = pending.popleft()
            return batch, collect()

        try:
            for batch in batches:
                events.heartbeat()
                pending.append((batch, self._submit(batch.images)))
                if len(pending) >= depth:
                    yield oldest()
            while pending:
                yield oldest()
        finally:  # an abandoned pass must leave no runner busy
            while pending:
                with suppress(Exception):
                    oldest()

    def logits(self, batches: Iterable[Batch]) -> Floats:
        """Of every image. Raises BadInput if one cannot be read."""
        return np.concatenate([logits for _, logits in self.infer(map(Batch.checked, batches))])

    def _submit(self, images: Images) -> Callable[[], Floats]:
        if self._pool is None:
            return self._runners[0].submit(images)
        return self._pool.submit(self._on_an_idle_one, images).result

    def _on_an_idle_one(self, images: Images) -> Floats:
        runner = self._idle.get()
        try:
            return runner.infer(images)
        finally:
            self._idle.put(runner)
