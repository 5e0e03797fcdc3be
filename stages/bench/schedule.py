"""Runs the rows: each is scored in a process of its own, and then the processes take turns at timing."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from pipeline import environment, events
from pipeline.data import FAKE
from pipeline.devices import nvidia_gpus
from pipeline.engines import Setting
from pipeline.errors import BadInput, PipeError, Unavailable
from pipeline.measure import clock
from pipeline.measure.clock import Span
from pipeline.results import Row
from pipeline.worker import Worker
from stages.bench.runner import RowRunner, Workload
from stages.options import Timing

ROUNDS = 5
_DEFAULT_ROUND = Span(calls=2, seconds=0.25)
_DEFAULT_WARM_UP = Span(calls=2, seconds=0.25)
_PAUSE_SECONDS = 0.05  # for the last row's threads to stop spinning
_SLOW_CALL_SECONDS = 0.1  # past this, cold caches after a turn are too small a part to run off first
_MOST_IN_A_GROUP = 12


@dataclass
class Entry:
    """A row on its way through the benchmark."""

    setting: Setting
    row: Row
    demanded: bool = False
    artifact: Path | None = None
    error: PipeError | None = None
    """Set if the row's fate is an error of the whole command."""
    durations: list[float] = field(default_factory=list)

    @property
    def alive(self) -> bool:
        return self.row.status == "ok"

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Let a failure cost this row alone. Bad input would cost every row, so it ends the command."""
        try:
            yield
        except BadInput:
            raise
        except Unavailable as error:
            self.row.status, self.row.reason = "skipped", str(error)
            self.error = error if self.demanded else None
        except PipeError as error:
            self.row.status, self.row.reason, self.error = "failed", str(error), error


def measure(entries: list[Entry], workload: Workload, timing: Timing | None) -> None:
    """Fill in the rows. With no `timing`, only their accuracy."""
    waiting = [entry for entry in entries if entry.alive]
    while waiting:
        with ExitStack() as processes:
            group: list[tuple[Entry, Worker]] = []
            while waiting and (not group or (timing and _has_room([entry for entry, _ in group]))):
                entry = waiting.pop(0)
                events.begin(f"Starting {entry.setting}")
                with entry.guard(), ExitStack() as on_trial:
                    arguments = workload, entry.setting, entry.row.feed, entry.artifact
                    worker = on_trial.enter_context(Worker(RowRunner, *arguments))
                    _score(entry, worker, workload, timing)
                    processes.enter_context(on_trial.pop_all())
                    group.append((entry, worker))
            if timing:
                _take_turns(group, timing)
            if timing and waiting:
                events.note("The rows do not all fit in memory together, so they are timed in groups.")


def _has_room(group: list[Entry]) -> bool:
    largest_mb = max(entry.row.peak_memory_mb or 0 for entry in group)
    return len(group) < _MOST_IN_A_GROUP and psutil.virtual_memory().available / 1e6 > 2 * largest_mb


def _score(entry: Entry, worker: Worker, workload: Workload, timing: Timing | None) -> None:
    row, device = entry.row, entry.setting.device
    if timing:
        worker.call("warm_up", _DEFAULT_WARM_UP if timing.warmup is None else Span(timing.warmup))
    top_labels, accuracy, fed_rate = worker.call("score", f"Scoring {entry.setting}", timing is not None)
    row.top_labels, row.images, row.options = top_labels.tolist(), len(top_labels), worker.call("options")
    vars(row).update(asdict(accuracy) if accuracy else {})
    if device.kind == "cuda":
        row.hardware = nvidia_gpus()[device.index].name
    else:
        row.hardware = environment.cpu_name() if device.kind == "cpu" else f"DirectML adapter {device.index}"
    if timing:
        row.fed_images_per_s = None if workload.images.source == FAKE else fed_rate
        worker.call("put_full_batch")
    row.peak_memory_mb = worker.call("peak_memory_mb")


def _take_turns(group: list[tuple[Entry, Worker]], timing: Timing) -> None:
    """Interleaved rounds, so that a machine that drifts does so for every row alike."""
    spans = [_DEFAULT_ROUND] * ROUNDS
    if timing.iterations:
        spans = [Span(len(range(first, timing.iterations, ROUNDS))) for first in range(ROUNDS)]
    turns = [(span, *member) for span in spans if span.calls for member in group]
    for span, entry, worker in events.track(turns, "Timing", len(turns)):
        if entry.alive:
            is_slow = min(entry.durations, default=0) > _SLOW_CALL_SECONDS
            time.sleep(_PAUSE_SECONDS)
            with entry.guard():
                entry.durations += worker.call("time_round", Span(0 if is_slow else 1), span)
                entry.row.peak_memory_mb = worker.call("peak_memory_mb")
    for entry, _ in group:
        if entry.alive:
            entry.row.latency_ms = clock.percentiles_ms(entry.durations)
            entry.row.timed_batches = len(entry.durations)
            entry.row.images_per_s = clock.rate(entry.setting.batch_size, entry.durations)
