"""One row's engine and feed. Each lives in a Worker of its own."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import events
from pipeline.bundle import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.engines import ENGINES, Setting
from pipeline.feeds import open_feed
from pipeline.measure import clock
from pipeline.measure.accuracy import Accuracy, Scorer
from pipeline.measure.memory import peak_memory_mb

_SHORTEST_FED_SECONDS = 0.5


@dataclass(frozen=True)
class Workload:
    """What every row of a benchmark is given."""

    bundle: Path
    images: Dataset
    targets: Indices | None
    workers: int | None


class RowRunner:
    def __init__(self, workload: Workload, setting: Setting, feed: str, artifact: Path) -> None:
        bundle = Bundle(workload.bundle)
        self._workload, self._setting = workload, setting
        self._engine = ENGINES[setting.engine](setting, bundle, artifact)
        self._feed = open_feed(
            feed, workload.images, bundle.preprocess, setting.batch_size, setting.device, workload.workers
        )

    def options(self) -> dict[str, Any]:
        return self._engine.options | {"decode": self._feed.decodes_on, "workers": self._feed.workers}

    def warm_up(self, span: clock.Span) -> None:
        """Leave a full batch in place, having run the short last one too: a new shape can mean new kernels."""
        if remainder := len(self._workload.images) % self._setting.batch_size:
            self._put(remainder)
            clock.time_calls(self._engine.run, clock.Span(min(span.calls, 1)))
        self.put_full_batch()
        clock.time_calls(self._engine.run, span)

    def score(self, activity: str, timed: bool) -> tuple[Indices, Accuracy | None, float]:
        """Each image's top label, the accuracy, and images per second from the feed's source to labels."""
        scorer = Scorer(len(self._workload.images), self._workload.targets)
        start = time.perf_counter()
        for batch in events.track(self._feed.batches(), activity, len(self._feed)):
            scorer.add(batch.indices, self._engine.infer(batch.whole()))
        passes = [time.perf_counter() - start]
        if timed and passes[0] < _SHORTEST_FED_SECONDS:  # too short to trust, so time more passes
            passes = clock.time_calls(self._label_all, clock.Span(1, _SHORTEST_FED_SECONDS))
        return scorer.top_labels(), scorer.accuracy(), clock.rate(len(self._workload.images), passes)

    def put_full_batch(self) -> None:
        self._put(self._setting.batch_size)

    def time_round(self, settle: clock.Span, span: clock.Span) -> list[float]:
        clock.time_calls(self._engine.run, settle)
        return clock.time_calls(self._engine.run, span)

    def peak_memory_mb(self) -> float:
        return peak_memory_mb()

    def _put(self, count: int) -> None:
        (batch,) = self._feed.batches(np.arange(count) % len(self._workload.images))
        self._engine.put(batch.whole())

    def _label_all(self) -> None:
        for batch in self._feed.batches():
            self._engine.infer(batch.whole()).argmax(axis=1)
