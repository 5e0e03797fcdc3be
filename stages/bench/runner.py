"""One row's engine and feed. Each lives in a Worker of its own."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.data.sources import FAKE
from pipeline.engines.base import RunConfig
from pipeline.engines.streams import Streams
from pipeline.feeds.base import Batch
from pipeline.measure import clock, reference_workload
from pipeline.measure.accuracy import Scorer
from pipeline.measure.clock import Duration
from pipeline.measure.memory import peak_memory_mb
from pipeline.system.cuda.monitor import Monitor
from pipeline.system.distributed.dist_info import DistInfo
from stages.common.options import DEFAULT_TIMEOUT, Timing

_WARM_UP = Duration(calls=2, seconds=0.25)
_ENGINE_ROUND = Duration(calls=1, seconds=0.06)
_MOST_SAMPLES = 200
_FED_ROUND_SECONDS = 0.1
_SHORTEST_PART_SECONDS = 2  # a feed takes a batch's time to start, which must stay a small share
_SLOW_CALL_SECONDS = 0.1  # past this, the caches that another row's turn left cold do not show


@dataclass(frozen=True)
class Workload:
    """What every row of a benchmark is given."""

    bundle: Path
    images: Dataset
    targets: Indices | None
    workers: int | None
    timeout: float = DEFAULT_TIMEOUT


class RowRunner:
    def __init__(self, workload: Workload, config: RunConfig, feed: str, artifact: Path) -> None:
        self._workload, self._config = workload, config
        self._monitor = Monitor(config.device) if config.device.kind == "cuda" else None
        self._streams = Streams(config, Bundle(workload.bundle), artifact)
        self._feed = self._streams.feed(feed, workload.images, workload.workers)
        self._scorer = Scorer(len(workload.images), workload.targets)
        self._parts = [np.arange(len(workload.images))]
        self._durations: list[float] = []
        self._fed_images, self._fed_seconds, self._waited = 0, 0.0, 0.0
        self._rounds: dict[str, list[float]] = {
            "images_per_s": [],
            "fed_images_per_s": [],
            "machine_pace": [],
        }

    def score(self, dist: DistInfo) -> None:
        """This seat's share: whole batches, so that each image has the neighbours that it would alone."""
        order = np.arange(len(self._workload.images))
        mine = order[order // self._config.batch_size % dist.world_size == dist.rank]
        count = math.ceil(len(mine) / self._config.batch_size)
        self._label(events.track(self._feed.batches(mine), f"Scoring {self._config}", count), scores=True)
        if self._monitor:
            self._monitor.read_growth()

    def warm_up(self, timing: Timing) -> float:
        """Get ready for the rounds, and return the memory that this took."""
        span, batch_size = (
            _WARM_UP if timing.warmup is None else Duration(timing.warmup),
            self._config.batch_size,
        )
        if short_batch := len(self._workload.images) % batch_size:  # a new shape can mean new kernels
            self._put(short_batch)
            self._streams.time(Duration(min(span.calls, 1)))
        self._put(batch_size)
        one_batch = min(self._streams.time(span), default=0) / self._config.streams
        one_batch += min(clock.time_calls(lambda: self._put(batch_size), Duration(1)))
        # A long pass is scored a part in each round, so that drift touches every row's fed rate alike.
        count = np.clip(
            one_batch * len(self._feed) // _SHORTEST_PART_SECONDS, 1, min(timing.turns, len(self._feed))
        )
        cuts = [math.ceil(len(self._feed) * part / count) * batch_size for part in range(1, int(count))]
        self._parts = np.split(self._parts[0], cuts)
        if self._monitor:
            self._monitor.read_growth()
        return peak_memory_mb()

    def take_turn(self, number: int, timing: Timing) -> list[float]:
        """One round: time the way from files to labels, and then the engine alone, whose times it returns."""
        self._time_fed(self._parts[number % len(self._parts)], scores=number < len(self._parts))
        span = Duration(calls) if (calls := timing.share_of_round(number)) else _ENGINE_ROUND
        self._put(self._config.batch_size)
        return self.time_engine(span)

    def time_engine(self, span: Duration = _ENGINE_ROUND) -> list[float]:
        """A round of the engine alone, on the batch that the last turn left in place."""
        self._rounds["machine_pace"].append(
            reference_workload.pace()
        )  # first, while no thread of the engine spins
        if min(self._durations, default=0) < _SLOW_CALL_SECONDS:
            self._streams.time(Duration(1))
        durations = self._streams.time(span)
        if self._monitor:
            self._monitor.read_pace()
        self._durations += durations
        self._rounds["images_per_s"].append(self._rate(durations))
        return durations

    def findings(self) -> tuple[Scorer, dict[str, Any]]:
        """Its scores, and the other fields of the row."""
        feed = self._feed
        failures = {"decoder_failures": feed.decoder_failures} if feed.decoder_failures else {}
        found: dict[str, Any] = {
            "options": self._streams.options
            | {"decode": feed.decodes_on, "workers": feed.workers}
            | failures,
            "peak_memory_mb": peak_memory_mb(),
            "gpu": self._monitor and self._monitor.findings(),
        }
        if self._durations:
            has_source = self._workload.images.source != FAKE
            copies = self._streams.time_copies().items()
            found |= {
                "copy_ms": {way: clock.percentiles_ms(each)["p50"] for way, each in copies} or None,
                "latency_ms": clock.percentiles_ms(self._durations),
                "timed_batches": len(self._durations),
                "images_per_s": self._rate(self._durations),
                "fed_images_per_s": self._fed_images / self._fed_seconds if has_source else None,
                "feed_wait_share": self._waited / self._fed_seconds if has_source else None,
                "rounds": self._rounds | ({} if has_source else {"fed_images_per_s": []}),
                "latency_samples_ms": clock.samples_ms(self._durations, _MOST_SAMPLES),
            }
        return self._scorer, found

    def _rate(self, durations: list[float]) -> float:
        return clock.rate(self._config.batch_size, durations) * self._config.streams

    def _waited_for(self, part: Indices) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch in self._feed.batches(part):
            self._waited += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    def _time_fed(self, part: Indices, *, scores: bool) -> None:
        passes = clock.time_calls(lambda: self._label(self._waited_for(part), scores=scores), Duration(1))
        rest = Duration(0, _FED_ROUND_SECONDS - passes[0])
        passes += clock.time_calls(lambda: self._label(self._waited_for(part), scores=False), rest)
        self._fed_images += len(part) * len(passes)
        self._fed_seconds += sum(passes)
        self._rounds["fed_images_per_s"].append(clock.rate(len(part), passes))

    def _label(self, batches: Iterable[Batch], *, scores: bool) -> None:
        for batch, logits in self._streams.infer(map(Batch.checked, batches)):
            if scores:
                self._scorer.add(batch.indices, logits)
            else:
                logits.argmax(axis=1)

    def _put(self, count: int) -> None:
        (batch,) = self._feed.batches(np.arange(count) % len(self._workload.images))
        self._streams.put(batch.whole())
