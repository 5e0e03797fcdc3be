"""Takes training's own steps against the clock. The rows take turns, and every rank does the same."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from threading import Event

from pipeline import events
from pipeline.data.dataset import DatasetSplits
from pipeline.data.sources import FAKE
from pipeline.feeds.tensors import Preloaded
from pipeline.measure import clock, rounds
from pipeline.measure.clock import Duration
from pipeline.measure.interleave import interleaved
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import runtime
from pipeline.training.history import TrainState
from pipeline.training.loop import PHASES, StepOptions, Trainer
from pipeline.training.phases import PhaseClock
from stages.bench_train.findings import TrainingRow, TrainingSpeed, conclude
from stages.bench_train.options import NHWC, PRELOADED, Trials
from stages.train import TrainOptions, plan

_WARM_UP_STEPS = 3
_ROUND_SECONDS = 0.5
_BATCHES_AHEAD = 3  # that a feed prepares while other rows have their turns


class Stepper:
    """A run that never ends, and that keeps nothing."""

    def __init__(
        self,
        options: TrainOptions,
        data: DatasetSplits,
        team: ProcessGroup,
        feed: str | None,
        manner: StepOptions,
    ) -> None:
        is_free = feed == PRELOADED or (feed is None and data.source == FAKE)
        self.plan = plan.make(replace(options, feed="pillow" if is_free else feed), data, team)
        self.feed, settings = PRELOADED if is_free else self.plan.feed, self.plan.settings
        training, self.validation = self.plan.open_feeds(team)
        if is_free:
            training = training._replace(
                feed=Preloaded(training.feed, settings.batch_size // team.dist.world_size)
            )
        self.trainer = Trainer(
            self.plan.model, training, settings, team, replace(manner, compiled=bool(options.compile))
        )
        self._pauses = self._endlessly()

    def take(self, steps: int) -> int:
        """At least so many, and how many it took: on a GPU the loop pauses only every few steps."""
        taken = 0
        while taken < steps:
            taken += next(self._pauses)
        return taken

    def begin_epoch(self) -> None:
        if 0 < self.trainer.position.tally.steps < self.trainer.steps_per_epoch:
            self._pauses = self._endlessly()

    def _endlessly(self) -> Iterator[int]:
        while True:
            self.trainer.position, done = TrainState(), 0
            for _ in self.trainer.rest_of_epoch(Event()):
                yield self.trainer.position.tally.steps - done
                done = self.trainer.position.tally.steps


class _Row:
    def __init__(
        self,
        trials: Trials,
        options: TrainOptions,
        data: DatasetSplits,
        team: ProcessGroup,
        feed: str | None,
        layout: str,
    ) -> None:
        self._clock, self._layout = PhaseClock(team.device), layout
        manner = StepOptions(
            channels_last=layout == NHWC, forward_only=trials.forward_only, phase=self._clock.phase
        )
        self.stepper = Stepper(options, data, team, feed, manner)
        self._steps: list[int] = []
        self._seconds: list[float] = []
        self._phases = dict.fromkeys(PHASES, 0.0)
        self._test_rate: float | None = None

    def warm_up(self, steps: int) -> float:
        """Returns the seconds of a step, once the first has set everything up."""
        self.stepper.take(min(steps, 1))
        taken: list[int] = []
        (seconds,) = clock.time_calls(lambda: taken.append(self.stepper.take(steps - 1)), Duration(1))
        return seconds / taken[0] if taken[0] else _ROUND_SECONDS

    def time(self, steps: int) -> None:
        self._clock.read()
        self._seconds += clock.time_calls(lambda: self._steps.append(self.stepper.take(steps)), Duration(1))
        self._phases = {name: self._phases[name] + seconds for name, seconds in self._clock.read().items()}

    def time_test_pass(self) -> None:
        validation = self.stepper.validation
        passes = clock.time_calls(lambda: self.stepper.trainer.validate(validation, Event()), Duration(1))
        self._test_rate = clock.rate(len(validation.targets), passes)

    def findings(self) -> TrainingRow:
        steps, seconds, size = (
            sum(self._steps),
            sum(self._seconds),
            self.stepper.plan.settings.images_per_step,
        )
        return TrainingRow(
            f"{self.stepper.feed}-{self._layout}",
            self.stepper.feed,
            self._layout,
            steps,
            size * steps / seconds,
            1000 * seconds / steps,
            {name: 1000 * total / steps for name, total in self._phases.items()},
            {
                "images_per_s": [
                    size * count / took for count, took in zip(self._steps, self._seconds, strict=True)
                ]
            },
            self._test_rate,
        )


def measure(trials: Trials, options: TrainOptions, data: DatasetSplits, team: ProcessGroup) -> TrainingSpeed:
    feeds: tuple[str | None, ...] = trials.feeds or (None,)
    rows = [_Row(trials, options, data, team, *each) for each in itertools.product(feeds, trials.layouts)]
    first = rows[0].stepper.plan
    with runtime.prepared(first.threads):
        _take_turns(rows, trials, team)
        for row in rows if trials.test_pass else ():
            row.time_test_pass()
    found = [row.findings() for row in rows]
    for each in found[1:]:
        each.speedup = rounds.speedup(
            each.rounds["images_per_s"], found[0].rounds["images_per_s"], found[0].id
        )
    workload = describe(first, team) | {"forward_only": trials.forward_only}
    return TrainingSpeed(workload, found, *conclude(found))


def describe(made: plan.Plan, team: ProcessGroup) -> dict[str, object]:
    return {
        "architecture": made.manifest.architecture.name,
        "data": made.manifest.data,
        "size": made.manifest.preprocess.size,
        "batch_size": made.settings.batch_size,
        "augment": made.settings.augment,
        "precision": made.settings.precision,
        "device": team.device.type,
        "ranks": team.dist.world_size,
        "threads": made.threads,
    }


def _take_turns(rows: list[_Row], trials: Trials, team: ProcessGroup) -> None:
    timing, warm_up = trials.timing, _WARM_UP_STEPS if trials.timing.warmup is None else trials.timing.warmup
    step_seconds = [
        max(team.all_gather(row.warm_up(warm_up))) for row in events.track(rows, "Warming up", len(rows))
    ]
    contenders = list(zip(rows, step_seconds, strict=True))
    for number, (row, seconds) in interleaved(
        contenders, trials.epochs or timing.turns, "Timing training steps"
    ):
        if trials.epochs:
            row.stepper.begin_epoch()
            row.time(row.stepper.trainer.steps_per_epoch)
            continue
        if len(rows) > 1 and row.stepper.feed not in (PRELOADED, "memory"):
            row.stepper.take(_BATCHES_AHEAD)
        row.time(timing.share_of_round(number) or max(round(_ROUND_SECONDS / seconds), 1))
