"""An engine with a feed in front of it. bench, tune, explain, profile and doctor run one in a Worker."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.engines.base import RunConfig
from pipeline.engines.cascade import SecondStage, open_streams
from pipeline.engines.registry import ENGINES
from pipeline.feeds.base import Batch
from pipeline.images.preprocessing import Floats
from pipeline.measure.clock import Duration, time_calls
from pipeline.system.worker import Worker
from pipeline.tasks.registry import prediction_task

_MIN_BATCHES = 3  # for each stream, so that filling and draining the queue is a small part of a pass


@dataclass(frozen=True)
class SessionSpec:
    """Everything that a child process needs to open an EngineSession."""

    bundle: Path
    config: RunConfig
    artifact: Path
    feed: str
    images: Dataset
    workers: int | None = None
    second_stage: SecondStage | None = None


def start_session(spec: SessionSpec, timeout: float | None = None) -> "Worker[EngineSession]":
    return Worker(partial(EngineSession, spec), timeout=timeout)


class EngineSession:
    def __init__(self, spec: SessionSpec) -> None:
        started = time.perf_counter()
        for name, value in ENGINES[spec.config.engine].worker_environment(spec.config).items():
            os.environ.setdefault(name, value)
        self.spec = spec
        self.bundle = Bundle(spec.bundle)
        self.task = prediction_task(self.bundle.manifest)
        self.streams = open_streams(spec.config, self.bundle, spec.artifact, spec.second_stage)
        self.feed = self.streams.feed(spec.feed, spec.images, spec.workers)
        self._startup_seconds = time.perf_counter() - started
        self._images_in_flight = spec.config.batch_size * spec.config.streams
        self._latest_rate = 0.0

    def startup_seconds(self) -> float:
        return self._startup_seconds

    def logits(self, images: Dataset | None = None, activity: str | None = None) -> Floats:
        """Return the logits of `images`, or of the session's own. With an `activity`, report progress."""
        feed = self.feed if images is None else self.streams.feed(self.spec.feed, images, self.spec.workers)
        batches = feed.batches()
        if activity:
            batches = events.track(batches, activity, len(feed))
        return self.streams.logits(batches)

    def logits_of_inputs(self, images: Floats) -> Floats:
        return self.streams.logits_of_inputs(images)

    def cycled_batches(self, image_count: int) -> Iterator[Batch]:
        """Yield batches of this many images in all, repeating the session's images as often as needed."""
        return self.feed.batches(np.arange(image_count) % len(self.spec.images))

    def infer(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Floats]]:
        """Yield each batch with its logits. Raises UnreadableImage for an image that cannot be read."""
        return self.streams.infer(map(Batch.checked, batches))

    def label_and_discard(self, batches: Iterable[Batch]) -> None:
        """Do all the work from files to labels, for timing."""
        for _, logits in self.infer(batches):
            self.task.decide(logits)

    def load_batch(self, image_count: int) -> None:
        """Put one batch on the device, where `streams.time` can run it repeatedly."""
        (batch,) = self.cycled_batches(image_count)
        self.streams.put(batch.checked_images())

    def warm_up(self) -> None:
        self._time_pass(self._images_in_flight)
        self._latest_rate = self._images_in_flight / self._time_pass(self._images_in_flight)

    def end_to_end_rate(self, seconds: float) -> float:
        """Return images per second from files to labels, over a pass of about this length."""
        batches_per_stream = math.ceil(self._latest_rate * seconds / self._images_in_flight)
        image_count = self._images_in_flight * max(batches_per_stream, _MIN_BATCHES)
        self._latest_rate = image_count / self._time_pass(image_count)
        return self._latest_rate

    def batch_latencies(self, seconds: float) -> list[float]:
        """Return the seconds that batches take on the engine alone, while every stream is busy."""
        self.load_batch(self.spec.config.batch_size)
        return self.streams.time(Duration(_MIN_BATCHES, seconds))

    def _time_pass(self, image_count: int) -> float:
        (seconds,) = time_calls(lambda: self.label_and_discard(self.cycled_batches(image_count)), Duration(1))
        return seconds
