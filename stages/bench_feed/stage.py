"""`pipe bench-feed`: a training pass and a test pass of each feed, with no model."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pipeline import events
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE, open_data
from pipeline.engines.pytorch import TorchEngine, torch_device
from pipeline.errors import (
    PipeError,
    Unavailable,
    attempt,
    most_severe,
)
from pipeline.feeds.registry import FEEDS, open_feed
from pipeline.images import augmentation
from pipeline.images.preprocessing import IMAGENET, Preprocess
from pipeline.measure import clock, rounds
from pipeline.measure.clock import Duration
from pipeline.measure.interleave import interleaved
from pipeline.system import environment
from pipeline.system.devices import CPU, Device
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
    """Where its operators run: cpu or gpu."""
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
class _Workload:
    images: dict[str, Dataset]
    preprocess: Preprocess
    kinds: tuple[str, ...]
    batch_size: int
    device: Device
    workers: int


def bench_feed(data: DataOptions, trials: FeedTrials) -> FeedSpeed:
    for feed in set(trials.feeds) - {DATALOADER}:
        FEEDS[feed].require()
    TorchEngine.require(device := device_for("torch", trials.device))
    work, errors = _workload(data, trials, device), list[PipeError]()
    rows = [
        FeedRow(f"{feed}-{place}" if feed == "dali" else feed, feed, place)
        for feed in dict.fromkeys((DATALOADER, *(trials.feeds or FEEDS)))
        for place in _places(feed, device)
    ]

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
        workers: dict[str, Worker[_Passes]] = {}
        for row in events.track(rows, "Starting the feeds", len(rows)):
            with recording_failure(row):
                workers[row.id] = stack.enter_context(Worker(_Passes, timeout=DEFAULT_TIMEOUT))
                row.setup_s = workers[row.id].call(_Passes.open, work, row.feed, row.decode)
        rounds_of_passes = trials.rounds * len(PASSES)
        for number, row in interleaved(
            rows, rounds_of_passes, "Timing the feeds", lambda row: row.status == "ok"
        ):
            name = PASSES[number % len(PASSES)]
            with recording_failure(row):
                row.rounds[name].append(workers[row.id].call(_Passes.images_per_s, name))
    for row in (row for row in rows if row.status == "ok"):
        row.images_per_s = {name: statistics.harmonic_mean(rates) for name, rates in row.rounds.items()}
        if rows[0].status == "ok" and row is not rows[0]:
            row.speedup = {
                name: rounds.speedup(row.rounds[name], rows[0].rounds[name], DATALOADER) for name in PASSES
            }
    workload = {
        "data": work.images[TRAIN].source,
        "images": {name: len(images) for name, images in work.images.items()},
        "size": work.preprocess.size,
        "batch_size": work.batch_size,
        "augment": work.kinds,
        "device": str(device),
        "workers": work.workers,
    }
    return FeedSpeed(workload, rows, most_severe(errors))


def _places(feed: str, device: Device) -> tuple[str, ...]:
    return (
        {"dali": ("cpu", "gpu"), "memory": ("gpu",)}.get(feed, ("cpu",))
        if device.kind == "cuda"
        else ("cpu",)
    )


def _workload(options: DataOptions, trials: FeedTrials, device: Device) -> _Workload:
    from stages.train import defaults

    data = open_data(options.data or FAKE, skip_bad=options.skip_bad)
    training, test = (
        data.first_of("train", "val").sample(options.limit),
        data.first_of("test", "val").sample(options.limit),
    )
    usual = (
        replace(IMAGENET, size=defaults.usual_size(training), crop_fraction=1.0)
        if defaults.is_small(training)
        else IMAGENET
    )
    kinds = (
        defaults.default_augmentation(training, mirror=data.mirror)
        if trials.augment is None
        else trials.augment
    )
    workers = environment.usable_cpus() if options.workers is None else options.workers
    return _Workload(
        {TRAIN: training, TEST: test},
        trials.preprocess.apply(usual),
        kinds,
        trials.batch_size,
        device,
        workers,
    )


class _Passes:
    """One feed, in a process of its own. Each ends in tensors on the device, as training takes them."""

    def open(self, work: _Workload, name: str, decode: str) -> float:
        """Returns the seconds until each pass has given a first batch, which are on no other clock."""
        import torch

        from pipeline.feeds import device_cache
        from pipeline.feeds.dataloader import TorchLoader
        from pipeline.feeds.resize_cache import shrink
        from pipeline.feeds.tensors import StreamingLoader
        from pipeline.training import runtime

        device, self._work, self._stack = torch_device(work.device), work, ExitStack()
        self._wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        if name != DATALOADER:  # as in `pipe train`
            self._stack.enter_context(runtime.prepared(environment.default_threads()))
        needed = sum(
            device_cache.bytes_to_hold(each, work.preprocess, work.kinds) for each in work.images.values()
        )
        if name == "memory" and needed > device_cache.room(device):
            raise Unavailable(f"It would need {needed / 1e9:.1f} GB. Add --limit.")

        def feed(images: Dataset, kinds: tuple[str, ...]) -> "TensorFeed":
            given = images, work.preprocess, work.batch_size
            if name == DATALOADER:
                return TorchLoader(*given, device, work.workers, kinds)
            if name == "memory":
                return device_cache.DeviceCachedLoader(*given, device, max(work.workers, 1), kinds)
            reduced, place = (
                shrink(images, work.preprocess, max(work.workers, 1)),
                work.device if decode == "gpu" else CPU,
            )
            return StreamingLoader(open_feed(name, reduced, *given[1:], place, work.workers), device)

        started = time.perf_counter()
        self._feeds = {
            each: feed(images, work.kinds * (each == TRAIN)) for each, images in work.images.items()
        }
        for each in PASSES:
            self._run(each, work.batch_size)
        return time.perf_counter() - started

    def images_per_s(self, name: str) -> float:
        return clock.rate(
            len(self._work.images[name]), clock.time_calls(lambda: self._run(name), Duration(1))
        )

    def _run(self, name: str, count: int | None = None) -> None:
        random, images = np.random.default_rng(0), len(self._work.images[name])
        order = (random.permutation(images) if name == TRAIN else np.arange(images))[:count]
        draws = (
            augmentation.draw(self._work.kinds, len(order), self._work.preprocess.size, random)
            if name == TRAIN
            else None
        )
        for _ in self._feeds[name].tensors(order, draws):
            events.heartbeat()
        self._wait()
