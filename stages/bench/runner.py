"""Measures one row. Each RowRunner lives in a child process of its own."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from pipeline import events
from pipeline.data.dataset import Indices
from pipeline.data.sources import FAKE
from pipeline.feeds.base import Batch
from pipeline.measure import clock, reference_workload
from pipeline.measure.clock import Duration
from pipeline.measure.memory import peak_memory_mb
from pipeline.results.fields import CopyTimes, GpuReadings, Latency, Rounds
from pipeline.runtime.session import EngineSession, SessionSpec
from pipeline.system.cuda.monitor import Monitor
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.tasks.base import RowScorer
from stages.common.options import Timing

_WARM_UP = Duration(calls=2, seconds=0.25)
_ENGINE_ROUND = Duration(calls=1, seconds=0.06)
_MAX_STORED_SAMPLES = 200
_END_TO_END_ROUND_SECONDS = 0.1
_MIN_CHUNK_SECONDS = 2  # a feed takes one batch's time to start, which must stay a small share of a chunk
_SHARE_OF_CHUNK_ON_CPU = 0.5  # there the feed has the engine's cores until it starts, so little time is lost
_SLOW_BATCH_SECONDS = 0.1  # a slower batch needs no untimed run first, as cold CPU caches hardly affect it


@dataclass(frozen=True)
class SpeedMeasurements:
    """The fields of a Row that timing fills in."""

    latency_ms: Latency
    latency_samples_ms: list[float]
    timed_batches: int
    images_per_s: float
    fed_images_per_s: float | None
    feed_wait_share: float | None
    copy_ms: CopyTimes | None
    rounds: Rounds
    worst_case_ms: float | None = None


@dataclass(frozen=True)
class Measurements:
    """What a row's process reports, apart from its scores."""

    options: dict[str, Any]
    peak_memory_mb: float
    gpu: GpuReadings | None = None
    speed: SpeedMeasurements | None = None
    passed_on: int | None = None
    """How many of the scored images a cascade passed on."""


class RowRunner:
    """`eval` calls `score`. `bench` calls `warm_up`, and then `time_round` for each round.

    Both end with `measurements`. In `bench` the timed end-to-end passes also score the images.
    """

    def __init__(self, spec: SessionSpec, targets: Indices | None) -> None:
        self._config = spec.config
        self._images = spec.images
        # Before the engine opens, so that it sees all the GPU memory that the engine takes.
        self._monitor = Monitor(spec.config.device) if spec.config.device.kind == "cuda" else None
        self._session = EngineSession(spec)
        self._streams = self._session.streams
        self._feed = self._session.feed
        self._scorer = self._session.task.scorer(len(spec.images), targets)
        self._passed_on = self._streams.passed_on
        self._chunks = [np.arange(len(spec.images))]
        self._batch_seconds: list[float] = []
        self._worst_case_seconds: list[float] = []
        self._end_to_end_images = 0
        self._end_to_end_seconds = 0.0
        self._feed_wait_seconds = 0.0
        self._rounds = Rounds(images_per_s=[], fed_images_per_s=[], machine_pace=[])

    def score(self, dist: DistInfo) -> None:
        """Score this rank's images. Ranks take whole batches, so each batch is as in a single process."""
        batch_size = self._config.batch_size
        indices = np.arange(len(self._images))
        batch_numbers = indices // batch_size
        own_indices = indices[batch_numbers % dist.world_size == dist.rank]
        batch_count = math.ceil(len(own_indices) / batch_size)
        self._score(events.track(self._feed.batches(own_indices), f"Scoring {self._config}", batch_count))
        if self._monitor:
            self._monitor.read_growth()

    def warm_up(self, timing: Timing) -> float:
        """Prepare for the timed rounds, and return the process's peak memory in MB."""
        batch_size = self._config.batch_size
        duration = _WARM_UP if timing.warmup is None else Duration(timing.warmup)
        last_batch_size = len(self._images) % batch_size
        if last_batch_size:  # the shorter last batch has a shape of its own, which can need other kernels
            self._session.load_batch(last_batch_size)
            self._streams.time(Duration(calls=min(duration.calls, 1)))  # none with --warmup 0
        self._session.load_batch(batch_size)
        engine_seconds = min(self._streams.time(duration), default=0) / self._config.streams
        (feed_seconds,) = clock.time_calls(lambda: self._session.load_batch(batch_size), Duration(1))
        self._chunks = self._split_test_set(engine_seconds + feed_seconds, timing.round_count)
        if self._monitor:
            self._monitor.read_growth()
        return peak_memory_mb()

    def time_round(self, round_number: int, timing: Timing) -> list[float]:
        """Time a chunk end-to-end, and then the engine alone. Returns the engine's seconds for each batch."""
        if round_number == 0 and timing.warmup != 0:  # it has idled while the other rows started
            self._streams.time(Duration(1))
        chunk = self._chunks[round_number % len(self._chunks)]
        self._time_end_to_end(chunk, is_first_pass=round_number < len(self._chunks))
        calls = timing.iterations_in_round(round_number)
        self._session.load_batch(self._config.batch_size)
        return self.time_engine(Duration(calls) if calls else _ENGINE_ROUND)

    def time_engine(self, duration: Duration = _ENGINE_ROUND) -> list[float]:
        """Time one round of the engine alone, on the batch that is already on the device."""
        # Measure the machine's own speed first, while none of the engine's threads is busy-waiting.
        self._rounds["machine_pace"].append(reference_workload.machine_speed())
        if min(self._batch_seconds, default=0) < _SLOW_BATCH_SECONDS:
            self._streams.time(Duration(1))  # untimed, to warm the caches
        seconds = self._streams.time(duration)
        if self._monitor:
            self._monitor.read_clocks()
        self._batch_seconds += seconds
        self._worst_case_seconds += self._streams.worst_case_seconds
        self._rounds["images_per_s"].append(self._engine_rate(seconds))
        return seconds

    def measurements(self) -> tuple[RowScorer, Measurements]:
        """Return the scores, and the other fields of the row."""
        feed = self._feed
        options = self._streams.options | {"decode": feed.decodes_on, "workers": feed.workers}
        if feed.decoder_failures:
            options["decoder_failures"] = feed.decoder_failures
        return self._scorer, Measurements(
            options=options,
            peak_memory_mb=peak_memory_mb(),
            gpu=cast(GpuReadings | None, self._monitor.summary()) if self._monitor else None,
            speed=self._speed() if self._batch_seconds else None,
            passed_on=self._passed_on,
        )

    def _speed(self) -> SpeedMeasurements:
        copies = self._streams.time_copies()
        copy_ms = {direction: clock.percentiles_ms(seconds)["p50"] for direction, seconds in copies.items()}
        rounds = self._rounds.copy()
        worst_case = self._worst_case_seconds
        end_to_end_rate = None
        feed_wait_share = None
        if self._images.source == FAKE:  # generated images say nothing about decoding
            rounds["fed_images_per_s"] = []
        else:
            end_to_end_rate = self._end_to_end_images / self._end_to_end_seconds
            feed_wait_share = self._feed_wait_seconds / self._end_to_end_seconds
        return SpeedMeasurements(
            latency_ms=cast(Latency, clock.percentiles_ms(self._batch_seconds)),
            latency_samples_ms=clock.samples_ms(self._batch_seconds, _MAX_STORED_SAMPLES),
            timed_batches=len(self._batch_seconds),
            images_per_s=self._engine_rate(self._batch_seconds),
            fed_images_per_s=end_to_end_rate,
            feed_wait_share=feed_wait_share,
            copy_ms=cast(CopyTimes, copy_ms) if copy_ms else None,
            rounds=rounds,
            worst_case_ms=clock.percentiles_ms(worst_case)["p50"] if worst_case else None,
        )

    def _split_test_set(self, seconds_per_batch: float, rounds: int) -> list[Indices]:
        """Split a long pass into a chunk for each round, so that drift affects all rows alike."""
        batch_count = len(self._feed)
        min_seconds = _MIN_CHUNK_SECONDS * (
            _SHARE_OF_CHUNK_ON_CPU if self._config.device.kind == "cpu" else 1
        )
        chunk_count = int(seconds_per_batch * batch_count // min_seconds)
        chunk_count = max(min(chunk_count, rounds, batch_count), 1)
        first_batches = [math.ceil(batch_count * chunk / chunk_count) for chunk in range(1, chunk_count)]
        boundaries = [batch * self._config.batch_size for batch in first_batches]
        return np.split(np.arange(len(self._images)), boundaries)

    def _engine_rate(self, batch_seconds: list[float]) -> float:
        return clock.rate(self._config.batch_size, batch_seconds) * self._config.streams

    def _time_end_to_end(self, chunk: Indices, *, is_first_pass: bool) -> None:
        """Time one pass over the chunk, and more if it is short. Only the very first pass is scored."""

        def scored_pass() -> None:
            self._score(self._timed_batches(chunk))

        def unscored_pass() -> None:
            self._session.label_and_discard(self._timed_batches(chunk))

        pass_seconds = clock.time_calls(scored_pass if is_first_pass else unscored_pass, Duration(calls=1))
        rest_of_round = Duration(calls=0, seconds=_END_TO_END_ROUND_SECONDS - pass_seconds[0])
        pass_seconds += clock.time_calls(unscored_pass, rest_of_round)
        self._end_to_end_images += len(chunk) * len(pass_seconds)
        self._end_to_end_seconds += sum(pass_seconds)
        self._rounds["fed_images_per_s"].append(clock.rate(len(chunk), pass_seconds))

    def _timed_batches(self, chunk: Indices) -> Iterator[Batch]:
        """Yield the chunk's batches, and add up the time spent waiting for the feed."""
        started = time.perf_counter()
        for batch in self._feed.batches(chunk):
            self._feed_wait_seconds += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    def _score(self, batches: Iterable[Batch]) -> None:
        passed_on_before = self._streams.passed_on or 0
        for batch, logits in self._session.infer(batches):
            self._scorer.add(batch.indices, logits)
        if self._passed_on is not None:
            self._passed_on += (self._streams.passed_on or 0) - passed_on_before
