"""Parallel streams of one engine. On a CPU, cores that each run a batch never wait for one another."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from pipeline.bundle import Bundle
from pipeline.engines import ENGINES, Engine, Setting
from pipeline.feeds import Batch, Images
from pipeline.measure.clock import Span, time_calls
from pipeline.preprocess import Floats

_WAITING_PER_STREAM = 3


class Streams:
    """With one stream, all runs on the caller's thread, to which a GPU's context may be bound."""

    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        first = ENGINES[setting.engine](setting, bundle, artifact)
        self.options = first.options | {"streams": setting.streams, "input_type": setting.input_type}
        self._engines = [first, *(first.twin() for _ in range(setting.streams - 1))]
        self._pool = ThreadPoolExecutor(setting.streams) if setting.streams > 1 else None

    def put(self, images: Images) -> None:
        for engine in self._engines:
            engine.put(images)

    def time(self, span: Span) -> list[float]:
        """The seconds of each run of the batch that was put, on all streams at once."""
        each = (self._pool.map if self._pool else map)(lambda one: time_calls(one.run, span), self._engines)
        return [duration for durations in each for duration in durations]

    def infer(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Floats]]:
        """Each batch with its logits, in order. A batch goes to whichever stream is free."""
        if self._pool is None:
            yield from ((batch, self._engines[0].infer(batch.images)) for batch in batches)
            return
        idle: SimpleQueue[Engine] = SimpleQueue()
        for engine in self._engines:
            idle.put(engine)

        def on_one(batch: Batch) -> tuple[Batch, Floats]:
            engine = idle.get()
            try:
                return batch, engine.infer(batch.images)
            finally:
                idle.put(engine)

        pending: deque[Future[tuple[Batch, Floats]]] = deque()
        try:
            for batch in batches:
                pending.append(self._pool.submit(on_one, batch))
                if len(pending) >= _WAITING_PER_STREAM * len(self._engines):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:  # an abandoned pass must leave no engine busy
            for future in [future for future in pending if not future.cancel()]:
                future.exception()
