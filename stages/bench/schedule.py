"""Runs the rows, each in a process of its own. For timing, the processes take turns."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil

from pipeline import events
from pipeline.engines.base import RunConfig
from pipeline.errors import BadInput, OutOfMemory, PipeError, Unavailable
from pipeline.measure.accuracy import Scorer
from pipeline.results.records import Row
from pipeline.system import environment
from pipeline.system.devices import Device, nvidia_gpus
from pipeline.system.worker import Worker
from stages.bench.ranks import Ranks
from stages.bench.runner import RowRunner, Workload
from stages.common.options import DEFAULT_ROUNDS, Timing

_PAUSE_SECONDS = 0.02  # for the last row's threads to stop spinning
_MOST_IN_A_GROUP = 12
# glibc would keep a few freed batches in the heap of each of DALI's threads, more as a pass goes on.
# A timed row keeps the defaults, under which users' own programs run.
_FRUGAL = {"MALLOC_MMAP_THRESHOLD_": str(4 << 20), "MALLOC_TRIM_THRESHOLD_": str(8 << 20)}
_QUICK_BATCH_SECONDS, _MORE_ROUNDS = 0.1, 10

Findings = tuple[Scorer, dict[str, Any]]


@dataclass
class Entry:
    """A row on its way through the benchmark."""

    config: RunConfig
    row: Row
    demanded: bool = False
    budget: str | None = None
    """How an int8 file stood on the judging images."""
    artifact: Path | None = None
    error: PipeError | None = None
    """Set if the row's fate is an error of the whole command."""

    @property
    def alive(self) -> bool:
        return self.row.status == "ok"

    @contextmanager
    def guard(self, worker: Worker | None = None) -> Iterator[None]:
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
        if worker and not self.alive:
            worker.close()  # the other rows can use its memory


def score(entries: list[Entry], workload: Workload, ranks: Ranks) -> None:
    """Fill in the rows' accuracy."""

    def my_share(entry: Entry) -> Findings:
        with _start(replace(entry, config=ranks.share_of(entry.config)), workload, _FRUGAL) as worker:
            worker.call("score", ranks.dist)
            return cast(Findings, worker.call("findings"))

    for entry in (entry for entry in entries if entry.alive):
        with entry.guard():
            (scorer, fields), *others = ranks.each(partial(my_share, entry))
            for other, _ in others:
                scorer.merge(other)
            fields["options"] |= {"ranks": ranks.dist.world_size} if others else {}
            _fill(entry, scorer, fields)


def measure(entries: list[Entry], workload: Workload, timing: Timing) -> None:
    """Fill in the rows' accuracy and speed."""
    waiting = deque(entry for entry in entries if entry.alive)
    while waiting:
        with ExitStack() as processes:
            _take_turns(_start_group(waiting, workload, timing, processes), timing)
        if waiting:
            events.note("There are too many rows to hold in memory together, so they are timed in groups.")


def _start(entry: Entry, workload: Workload, env: dict[str, str] | None = None) -> Worker:
    events.begin(f"Starting {entry.config}", minor=True)
    return Worker(
        RowRunner, workload, entry.config, entry.row.feed, entry.artifact, env=env, patience=workload.timeout
    )


def _start_group(
    waiting: deque[Entry], workload: Workload, timing: Timing, processes: ExitStack
) -> list[tuple[Entry, Worker]]:
    """Start waiting rows for as long as there is room for another like the largest, twice over."""
    group: list[tuple[Entry, Worker]] = []
    largest_mb = 0.0
    while (
        waiting and len(group) < _MOST_IN_A_GROUP and psutil.virtual_memory().available / 1e6 > 2 * largest_mb
    ):
        entry = waiting.popleft()
        with entry.guard(), ExitStack() as until_warm:
            worker = until_warm.enter_context(_start(entry, workload))
            largest_mb = max(largest_mb, worker.call("warm_up", timing))
            processes.enter_context(until_warm.pop_all())
            group.append((entry, worker))
        if group and isinstance(entry.error, OutOfMemory):
            # The others may have filled the memory, so it gets another try, first in the next group.
            entry.row.status, entry.row.reason, entry.error = "ok", None, None
            waiting.appendleft(entry)
            break
    return group


def _take_turns(group: list[tuple[Entry, Worker]], timing: Timing) -> None:
    """Interleaved rounds, so that a machine that drifts does so for every row alike."""
    slowest = 0.0

    def each(numbers: range, activity: str) -> Iterator[tuple[int, Entry, Worker]]:
        turns = [(number, *member) for number in numbers for member in group]
        for turn in (turn for turn in events.track(turns, activity, len(turns)) if turn[1].alive):
            time.sleep(_PAUSE_SECONDS)
            yield turn

    for number, entry, worker in each(range(timing.turns), "Scoring and timing in turns"):
        with entry.guard(worker):
            slowest = max(slowest, min(worker.call("take_turn", number, timing)))
    # A short round says little on a noisy machine, and costs little.
    if (
        slowest < _QUICK_BATCH_SECONDS
        and not timing.iterations
        and (timing.rounds or DEFAULT_ROUNDS) >= DEFAULT_ROUNDS
    ):
        for _, entry, worker in each(range(_MORE_ROUNDS), "Timing the engines in turns"):
            with entry.guard(worker):
                worker.call("time_engine")
    for entry, worker in (member for member in group if member[0].alive):
        with entry.guard():
            _fill(entry, *worker.call("findings"))


def _fill(entry: Entry, scorer: Scorer, fields: dict[str, Any]) -> None:
    accuracy, top_labels, row = scorer.accuracy(), scorer.top_labels(), entry.row
    vars(row).update(fields | (asdict(accuracy) if accuracy else {}))
    row.images, row.top_labels = len(top_labels), top_labels.tolist()
    row.hardware = row.options.pop("adapter", None) or _hardware(entry.config.device)
    row.options |= {"budget": entry.budget} if entry.budget else {}
    if causes := (row.gpu or {}).get("throttled_by"):
        events.warn(f"The GPU's clocks were held down while {row.id} ran ({', '.join(causes)}).")


def _hardware(device: Device) -> str:
    if device.kind == "cuda":
        return nvidia_gpus()[device.index].name
    return environment.cpu_name() if device.kind == "cpu" else f"DirectML adapter {device.index}"
