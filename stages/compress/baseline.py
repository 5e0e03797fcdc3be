"""The original in the configuration of the search: the answers to match, and the speed to beat."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from pipeline import events
from pipeline.compress.selection import Mask, Validation
from pipeline.data.dataset import Dataset
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.images.preprocessing import FLOAT32, Floats
from pipeline.measure.accuracy import require_finite
from pipeline.measure.interleave import interleaved
from pipeline.precisions.registry import FP32
from pipeline.runtime.session import EngineSession, start_session
from pipeline.system.worker import Worker
from stages.common.context import Context
from stages.common.options import DEFAULT_TIMEOUT

_REFERENCE_BATCH = 8
_CHUNK = 128
_TIMING_IMAGES = 256
_ROUNDS = 3
_ROUND_SECONDS = 0.5


class Baseline:
    def __init__(
        self, context: Context, config: RunConfig, feed: str, images: Dataset, stack: ExitStack
    ) -> None:
        """Its processes last as long as `stack`."""
        self.context = context
        self.config = config
        self.feed = feed
        self.timing_images = images.take(np.arange(min(len(images), _TIMING_IMAGES)))
        self._worker = stack.enter_context(self._start(config, feed))
        self._worker.call(EngineSession.warm_up)
        self._rates = [self._worker.call(EngineSession.end_to_end_rate, _ROUND_SECONDS)]

    @property
    def images_per_s(self) -> float:
        return statistics.median(self._rates)

    def logits(self, images: Dataset, activity: str | None = None) -> Floats:
        return self._worker.call(EngineSession.logits, images, activity)

    def validate(self, images: Dataset, is_seen: Mask, seconds: float, at_least: int) -> Validation:
        """Run the first images, in fp32 and as shipped: as many as take this long, and `at_least`."""
        fp32 = RunConfig("ort", ENGINES["ort"].best_device(), FP32.name, _REFERENCE_BATCH)
        deadline = time.monotonic() + seconds
        reference = []
        as_shipped = []
        done = 0
        with self._start(fp32, "pillow") as worker:
            while done < len(images) and (done < at_least or time.monotonic() < deadline):
                events.emit(
                    events.Progress("Running the original on the validation images", done, len(images))
                )
                chunk = images.take(np.arange(done, min(done + _CHUNK, len(images))))
                reference.append(worker.call(EngineSession.logits, chunk))
                as_shipped.append(self.logits(chunk))
                require_finite(reference[-1] + as_shipped[-1])
                done += len(chunk)
        targets = None if images.targets is None else images.targets[:done]
        return Validation(np.concatenate(reference), np.concatenate(as_shipped), targets, is_seen[:done])

    def speedup_of(self, other: Worker[EngineSession]) -> float:
        """Time another model from files to labels, in turns with the original."""
        for worker in (other, self._worker):  # the original has idled for minutes
            worker.call(EngineSession.warm_up)
        own_rates: list[float] = []
        other_rates: list[float] = []
        for _, (worker, rates) in interleaved([(self._worker, own_rates), (other, other_rates)], _ROUNDS):
            rates.append(worker.call(EngineSession.end_to_end_rate, _ROUND_SECONDS))
        self._rates += own_rates
        return float(np.median(np.divide(other_rates, own_rates)))

    def start_teacher(self) -> Worker[EngineSession]:
        """Start the original for batches of normalized images, as training makes them."""
        return self._start(replace(self.config, input_type=FLOAT32), self.feed)

    def _start(self, config: RunConfig, feed: str) -> Worker[EngineSession]:
        return start_session(self.context.session_spec(config, feed, self.timing_images), DEFAULT_TIMEOUT)
