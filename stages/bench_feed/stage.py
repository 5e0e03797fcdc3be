"""`pipe bench-feed`: a training pass and a test pass of each feed, with no model."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pipeline import events
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE, open_data
from pipeline.engines.pytorch import TorchEngine, torch_device
from pipeline.errors import PipeError, Unavailable, attempt, most_severe
from pipeline.feeds.reduced import REDUCED
from pipeline.feeds.registry import FEEDS
from pipeline.images import augmentation
from pipeline.images.preprocessing import IMAGENET, Preprocess
from pipeline.measure import clock, rounds
from pipeline.measure.clock import Duration
from pipeline.measure.interleave import interleaved
from pipeline.system import environment
from pipeline.system.devices import Device
from pipeline.system.worker import Worker
from stages.bench_feed.options import DATALOADER, FeedTrials
from stages.common.options import DEFAULT_TIMEOUT, DataOptions, device_for

if TYPE_CHECKING:
    from pipeline.feeds.tensors import TensorFeed


PASSES = TRAIN, TEST = ("train", "test")


@dataclass
class FeedRow:
    id: str
    feed: str
    decode: str
    """Where the feed decodes: cpu or gpu."""
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str | None = None
    setup_s: float | None = None
    images_per_s: dict[str, float] | None = None
    speedup: dict[str, dict[str, Any]] | None = None
    rounds: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in PASSES})


@dataclass(frozen=True)
class FeedSpeed:
    workload: dict[str, Any]
    rows: list[FeedRow]
    error: PipeError | None


@dataclass(frozen=True)
class _FeedWorkload:
    images: dict[str, Dataset]
    """The images of each pass."""
    preprocess: Preprocess
    augment: tuple[str, ...]
    batch_size: int
    device: Device
    workers: int

    def describe(self) -> dict[str, Any]:
        return {
            "data": self.images[TRAIN].source,
            "images": {name: len(images) for name, images in self.images.items()},
            "size": self.preprocess.size,
            "batch_size": self.batch_size,
            "augment": self.augment,
            "device": str(self.device),
            "workers": self.workers,
        }


def bench_feed(data: DataOptions, trials: FeedTrials) -> FeedSpeed:
    """Time each feed against PyTorch's DataLoader, which is the first row."""
    for feed in set(trials.feeds) - {DATALOADER}:
        FEEDS[feed].require()
    device = device_for("torch", trials.device)
    TorchEngine.require(device)
    workload = _prepare_workload(data, trials, device)
    by_default = [feed for feed in FEEDS if feed != REDUCED]  # in training, every feed reduces large photos
    rows = [
        FeedRow(f"{feed}-{decode}" if feed == "dali" else feed, feed, decode)
        for feed in dict.fromkeys((DATALOADER, *(trials.feeds or by_default)))
        for decode in _decode_devices(feed, device)
    ]
    errors = _time_rows(rows, workload, trials)
    _summarize_rounds(rows)
    return FeedSpeed(workload.describe(), rows, most_severe(errors))


def _decode_devices(feed: str, device: Device) -> tuple[str, ...]:
    if device.kind == "cuda" and feed == "dali":
        return ("cpu", "gpu")
    if device.kind == "cuda" and feed == "memory":
        return ("gpu",)
    return ("cpu",)


def _prepare_workload(options: DataOptions, trials: FeedTrials, device: Device) -> _FeedWorkload:
    from stages.train import defaults

    data = open_data(options.data or FAKE, options.columns, skip_bad=options.skip_bad)
    training = data.first_of("train", "val").sample(options.limit)
    test = data.first_of("test", "val").sample(options.limit)
    preprocess = IMAGENET
    if defaults.is_small(training):
        preprocess = replace(IMAGENET, size=defaults.typical_size(training), crop_fraction=1.0)
    augment = trials.augment
    if augment is None:
        augment = defaults.default_augmentation(training, mirror=data.mirror)
    return _FeedWorkload(
        images={TRAIN: training, TEST: test},
        preprocess=trials.preprocess.apply(preprocess),
        augment=augment,
        batch_size=trials.batch_size,
        device=device,
        workers=environment.usable_cpus() if options.workers is None else options.workers,
    )


def _time_rows(rows: list[FeedRow], workload: _FeedWorkload, trials: FeedTrials) -> list[PipeError]:
    """Fill in the rows' timings. Returns the errors of feeds that failed, or were named and cannot run."""
    errors: list[PipeError] = []

    @contextmanager
    def recording_failure(row: FeedRow) -> Iterator[None]:
        with attempt() as outcome:
            yield
        if outcome.error:
            row.status = "skipped" if isinstance(outcome.error, Unavailable) else "failed"
            row.reason = str(outcome.error)
            if row.status == "failed" or row.feed in trials.feeds:
                errors.append(outcome.error)

    with ExitStack() as stack:
        workers: dict[str, Worker[_FeedTimer]] = {}
        for row in events.track(rows, "Starting the feeds", len(rows)):
            with recording_failure(row):
                worker = stack.enter_context(Worker(partial(_FeedTimer, workload), timeout=DEFAULT_TIMEOUT))
                workers[row.id] = worker
                row.setup_s = worker.call(_FeedTimer.open, row.feed, row.decode)
        passes = trials.rounds * len(PASSES)
        for number, row in interleaved(rows, passes, "Timing the feeds", lambda row: row.status == "ok"):
            pass_name = PASSES[number % len(PASSES)]
            with recording_failure(row):
                row.rounds[pass_name].append(workers[row.id].call(_FeedTimer.images_per_s, pass_name))
    return errors


def _summarize_rounds(rows: list[FeedRow]) -> None:
    baseline = rows[0]
    for row in rows:
        if row.status != "ok":
            continue
        row.images_per_s = {name: statistics.harmonic_mean(rates) for name, rates in row.rounds.items()}
        if baseline.status == "ok" and row is not baseline:
            row.speedup = {
                name: rounds.speedup(row.rounds[name], baseline.rounds[name], DATALOADER) for name in PASSES
            }


class _FeedTimer:
    """Times one feed, in a child process. A pass ends with tensors on the device, as in training."""

    def __init__(self, workload: _FeedWorkload) -> None:
        self._workload = workload
        self._device = torch_device(workload.device)
        self._feeds: dict[str, TensorFeed] = {}
        self._stack = ExitStack()  # stays open until the process ends

    def open(self, feed: str, decode: str) -> float:
        """Open the feed for both passes, and return the seconds until each has given its first batch."""
        from pipeline.feeds import device_cache
        from pipeline.feeds.dataloader import TorchLoader
        from pipeline.training import runtime
        from stages.train import feeding

        workload = self._workload
        preprocess = workload.preprocess
        if feed != DATALOADER:  # as in `pipe train`
            self._stack.enter_context(runtime.prepared(environment.default_threads()))
        if feed == feeding.MEMORY:
            needed = feeding.memory_feed_bytes(
                workload.images[TRAIN], workload.images[TEST], preprocess, workload.augment
            )
            if needed > device_cache.available_bytes(self._device):
                raise Unavailable(f"It would need {needed / 1e9:.1f} GB. Add --limit.")

        started = time.perf_counter()
        for pass_name, images in workload.images.items():
            augment = workload.augment if pass_name == TRAIN else ()
            if feed == DATALOADER:
                self._feeds[pass_name] = TorchLoader(
                    images, preprocess, workload.batch_size, self._device, workload.workers, augment
                )
            else:
                self._feeds[pass_name] = feeding.open_tensor_feed(
                    feed,
                    images,
                    preprocess,
                    batch_size=workload.batch_size,
                    device=self._device,
                    workers=workload.workers,
                    augment=augment,
                    decode_on_cpu=decode == "cpu",
                )
        for pass_name in PASSES:
            self._run_pass(pass_name, limit=workload.batch_size)
        return time.perf_counter() - started

    def images_per_s(self, pass_name: str) -> float:
        seconds = clock.time_calls(lambda: self._run_pass(pass_name), Duration(1))
        return clock.rate(len(self._workload.images[pass_name]), seconds)

    def _run_pass(self, pass_name: str, limit: int | None = None) -> None:
        import torch

        workload = self._workload
        count = len(workload.images[pass_name])
        if pass_name == TRAIN:
            rng = np.random.default_rng(0)
            order = rng.permutation(count)[:limit]
            augment_params = augmentation.draw(workload.augment, len(order), workload.preprocess.size, rng)
        else:
            order = np.arange(count)[:limit]
            augment_params = None
        for _ in self._feeds[pass_name].tensors(order, augment_params):
            events.heartbeat()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
