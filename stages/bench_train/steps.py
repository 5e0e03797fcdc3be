"""Times the steps of the real training loop, in interleaved rounds. Every rank runs the same schedule."""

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
from pipeline.training.loop import AUGMENT, PHASES, StepOptions
from pipeline.training.phases import PhaseClock
from pipeline.training.settings import TrainSettings
from stages.bench_train.options import NHWC, PRELOADED, Trials
from stages.bench_train.results import TrainingRow, TrainingSpeed, find_bottleneck
from stages.train import TrainOptions, training_setup
from stages.train.feeding import MEMORY
from stages.train.training_setup import TrainingSetup

_WARMUP_STEPS = 3
_ROUND_SECONDS = 0.5
_PREFETCHED_BATCHES = 3


class Stepper:
    """Takes training steps on demand. It repeats the first epoch for ever, and saves nothing."""

    def __init__(
        self,
        options: TrainOptions,
        data: DatasetSplits,
        group: ProcessGroup,
        feed: str | None,
        step_options: StepOptions,
    ) -> None:
        is_preloaded = feed == PRELOADED or (feed is None and data.source == FAKE)
        # Without epochs, a frozen backbone would only have its head fitted, which takes no steps.
        given_settings = {"epochs": TrainSettings.epochs} | options.given_settings
        options = replace(options, feed="pillow" if is_preloaded else feed, given_settings=given_settings)
        self.setup = training_setup.prepare(options, data, group)
        self.feed = PRELOADED if is_preloaded else self.setup.feed
        training, self.validation = self.setup.open_feeds(group)
        if is_preloaded:
            batch_size = self.setup.settings.batch_size // group.dist.world_size
            training = training._replace(feed=Preloaded(training.feed, batch_size))
        self.trainer = self.setup.create_trainer(training, group, step_options)
        self._step_counts = self._train_forever()

    def take(self, steps: int) -> int:
        """Take at least this many steps, and return how many. On a GPU the loop yields only every few."""
        taken = 0
        while taken < steps:
            taken += next(self._step_counts)
        return taken

    def restart_epoch(self) -> None:
        if 0 < self.trainer.state.running.steps < self.trainer.steps_per_epoch:
            self._step_counts = self._train_forever()

    def _train_forever(self) -> Iterator[int]:
        """Yield the number of steps taken since the last yield."""
        while True:
            self.trainer.state = TrainState()
            running = self.trainer.state.running
            counted = 0
            for _ in self.trainer.rest_of_epoch(Event()):
                yield running.steps - counted
                counted = running.steps


class _RowTimer:
    """Times one feed with one memory layout."""

    def __init__(
        self,
        trials: Trials,
        options: TrainOptions,
        data: DatasetSplits,
        group: ProcessGroup,
        *,
        feed: str | None,
        layout: str,
    ) -> None:
        self._layout = layout
        self._phase_clock = PhaseClock(group.device)
        step_options = StepOptions(
            channels_last=layout == NHWC, forward_only=trials.forward_only, phase=self._phase_clock.phase
        )
        self.stepper = Stepper(options, data, group, feed, step_options)
        self._steps_by_round: list[int] = []
        self._seconds_by_round: list[float] = []
        self._phase_seconds = dict.fromkeys(PHASES, 0.0)
        if not self.stepper.setup.settings.batch_augment:
            del self._phase_seconds[AUGMENT]
        self._test_images_per_s: float | None = None

    def warm_up(self, steps: int) -> float:
        """Return the seconds per step, leaving out the first step, which is slow."""
        self.stepper.take(min(steps, 1))
        taken, seconds = self._time_steps(steps - 1)
        return seconds / taken if taken else _ROUND_SECONDS

    def time_round(self, steps: int) -> None:
        self._phase_clock.read()  # discards the phases of untimed steps
        taken, seconds = self._time_steps(steps)
        self._steps_by_round.append(taken)
        self._seconds_by_round.append(seconds)
        seconds_in_round = self._phase_clock.read()
        for phase in self._phase_seconds:
            self._phase_seconds[phase] += seconds_in_round[phase]

    def time_test_pass(self) -> None:
        validation = self.stepper.validation
        seconds = clock.time_calls(lambda: self.stepper.trainer.validate(validation, Event()), Duration(1))
        self._test_images_per_s = clock.rate(len(validation.targets), seconds)

    def result(self) -> TrainingRow:
        images_per_step = self.stepper.setup.settings.images_per_step
        total_steps = sum(self._steps_by_round)
        total_seconds = sum(self._seconds_by_round)
        by_round = zip(self._steps_by_round, self._seconds_by_round, strict=True)
        return TrainingRow(
            id=f"{self.stepper.feed}-{self._layout}",
            feed=self.stepper.feed,
            layout=self._layout,
            steps=total_steps,
            images_per_s=images_per_step * total_steps / total_seconds,
            step_ms=1000 * total_seconds / total_steps,
            phases_ms={phase: 1000 * seconds / total_steps for phase, seconds in self._phase_seconds.items()},
            rounds={"images_per_s": [images_per_step * steps / seconds for steps, seconds in by_round]},
            test_images_per_s=self._test_images_per_s,
        )

    def _time_steps(self, steps: int) -> tuple[int, float]:
        """Return the steps that were taken, and their seconds."""
        taken: list[int] = []
        (seconds,) = clock.time_calls(lambda: taken.append(self.stepper.take(steps)), Duration(1))
        return taken[0], seconds


def measure(trials: Trials, options: TrainOptions, data: DatasetSplits, group: ProcessGroup) -> TrainingSpeed:
    feeds: tuple[str | None, ...] = trials.feeds or (None,)
    timers = [
        _RowTimer(trials, options, data, group, feed=feed, layout=layout)
        for feed, layout in itertools.product(feeds, trials.layouts)
    ]
    setup = timers[0].stepper.setup
    with runtime.prepared(setup.threads):
        _time_rounds(timers, trials, group)
        if trials.test_pass:
            for timer in timers:
                timer.time_test_pass()

    rows = [timer.result() for timer in timers]
    baseline = rows[0]
    for row in rows[1:]:
        row.speedup = rounds.speedup(row.rounds["images_per_s"], baseline.rounds["images_per_s"], baseline.id)
    workload = describe_workload(setup, group) | {"forward_only": trials.forward_only}
    bottleneck, sentence = find_bottleneck(rows)
    return TrainingSpeed(workload, rows, bottleneck, sentence)


def describe_workload(setup: TrainingSetup, group: ProcessGroup) -> dict[str, object]:
    return {
        "architecture": setup.manifest.architecture.name,
        "data": setup.manifest.data,
        "size": setup.manifest.preprocess.size,
        "batch_size": setup.settings.batch_size,
        "augment": setup.settings.augment,
        "precision": setup.settings.precision,
        "device": group.device.type,
        "ranks": group.dist.world_size,
        "threads": setup.threads,
    }


def _time_rounds(timers: list[_RowTimer], trials: Trials, group: ProcessGroup) -> None:
    timing = trials.timing
    warmup_steps = _WARMUP_STEPS if timing.warmup is None else timing.warmup
    default_steps = {}
    for timer in events.track(timers, "Warming up", len(timers)):
        # All ranks must take the same number of steps, so they go by the slowest.
        step_seconds = max(group.all_gather(timer.warm_up(warmup_steps)))
        default_steps[timer] = max(round(_ROUND_SECONDS / step_seconds), 1)

    for round_number, timer in interleaved(
        timers, trials.epochs or timing.round_count, "Timing training steps"
    ):
        stepper = timer.stepper
        if trials.epochs:
            stepper.restart_epoch()
            timer.time_round(stepper.trainer.steps_per_epoch)
            continue
        if len(timers) > 1 and stepper.feed not in (PRELOADED, MEMORY):
            stepper.take(_PREFETCHED_BATCHES)  # these were decoded for free while the other rows ran
        timer.time_round(timing.iterations_in_round(round_number) or default_steps[timer])
