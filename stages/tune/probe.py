"""One setting under trial. Each lives in a Worker of its own."""

import math
import time
from pathlib import Path

import numpy as np

from pipeline.bundle import Bundle
from pipeline.data import Dataset
from pipeline.engines.streams import Streams
from pipeline.feeds import Feed, open_feed
from pipeline.measure.clock import Span
from pipeline.preprocess import Floats
from stages.tune.space import Choice

_FEWEST_BATCHES = 3  # for each stream, so that filling and draining them stays a small part of a pass


class Probe:
    def __init__(
        self, bundle: Path, choice: Choice, artifact: Path, images: Dataset, workers: int | None
    ) -> None:
        started = time.perf_counter()
        self._bundle, self._choice, self._workers = Bundle(bundle), choice, workers
        self._streams = Streams(choice.setting, self._bundle, artifact)
        self._feed, self._at_once = self._open(images), choice.setting.batch_size * choice.setting.streams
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
        (batch,) = self._feed.batches(np.arange(self._choice.setting.batch_size) % len(self._feed.dataset))
        self._streams.put(batch.whole())
        return self._streams.time(Span(_FEWEST_BATCHES, seconds))

    def logits(self, images: Dataset) -> Floats:
        return np.concatenate([logits for _, logits in self._streams.infer(self._open(images).batches())])

    def _open(self, images: Dataset) -> Feed:
        setting = self._choice.setting
        return open_feed(
            self._choice.feed,
            images,
            self._bundle.preprocess,
            setting.batch_size,
            setting.device,
            self._workers,
            setting.input_type,
        )

    def _pass(self, count: int) -> float:
        started = time.perf_counter()
        for batch, logits in self._streams.infer(
            self._feed.batches(np.arange(count) % len(self._feed.dataset))
        ):
            batch.whole()
            logits.argmax(axis=1)
        return time.perf_counter() - started
