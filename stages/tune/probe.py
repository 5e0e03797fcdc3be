"""One setting under trial. Each lives in a Worker of its own."""

import math
import time
from pathlib import Path

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.engines.streams import Streams
from pipeline.feeds.base import Batch
from pipeline.images.preprocessing import Floats
from pipeline.measure.clock import Duration, time_calls
from stages.tune.space import Choice

_FEWEST_BATCHES = 3  # for each stream, so that filling and draining them stays a small part of a pass


class Probe:
    def __init__(
        self, bundle: Path, choice: Choice, artifact: Path, images: Dataset, workers: int | None
    ) -> None:
        started = time.perf_counter()
        self._choice, self._workers = choice, workers
        self._streams = Streams(choice.config, Bundle(bundle), artifact)
        self._feed = self._streams.feed(choice.feed, images, workers)
        self._at_once = choice.config.batch_size * choice.config.streams
        self._startup = time.perf_counter() - started
        self._pass(self._at_once)
        self._rate = self._at_once / self._pass(self._at_once)

    def startup_seconds(self) -> float:
        return self._startup

    def images_per_s(self, seconds: float) -> float:
        """From files to labels."""
        count = self._at_once * max(math.ceil(self._rate * seconds / self._at_once), _FEWEST_BATCHES)
        self._rate = count / self._pass(count)
        return self._rate

    def durations(self, seconds: float) -> list[float]:
        """Of batches on the engine alone, while every stream is busy."""
        (batch,) = self._feed.batches(np.arange(self._choice.config.batch_size) % len(self._feed.dataset))
        self._streams.put(batch.whole())
        return self._streams.time(Duration(_FEWEST_BATCHES, seconds))

    def logits(self, images: Dataset) -> Floats:
        return self._streams.logits(self._streams.feed(self._choice.feed, images, self._workers).batches())

    def _pass(self, count: int) -> float:
        def label() -> None:
            batches = self._feed.batches(np.arange(count) % len(self._feed.dataset))
            for _, logits in self._streams.infer(map(Batch.checked, batches)):
                logits.argmax(axis=1)

        return time_calls(label, Duration(1))[0]
