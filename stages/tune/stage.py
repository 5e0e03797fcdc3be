"""`pipe tune`: the fastest setting on this machine that keeps the accuracy budget."""

import statistics
import time
from dataclasses import asdict
from typing import Any

from pipeline import events
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE, open_data
from pipeline.engines.base import PRECISIONS, RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.errors import BadInput, CheckFailed, PipeError, Unavailable
from pipeline.feeds.registry import FEEDS
from pipeline.measure import clock
from pipeline.onnx_io.contract import OnnxVariant
from pipeline.results import tuning
from pipeline.results.tuning import THROUGHPUT, Tuning
from pipeline.system import environment
from pipeline.system.worker import Worker
from stages.common import int8
from stages.common.artifacts import artifact_for
from stages.common.exporter import Artifact, Exporter
from stages.common.options import DEFAULT_TIMEOUT, RunOptions, TuneOptions
from stages.tune.probe import Probe
from stages.tune.race import Race, Trial
from stages.tune.space import Choice, Space

DEFAULT_SECONDS = 90.0
_IMAGES = 512
_TURN_SECONDS = 0.5
_TINY_TURN_SECONDS, _TINY_PIXELS = 0.1, 64 * 64  # such images pass by the thousand
_CLOSE_BEHIND = 0.7


class NothingToTune(BadInput):
    """What was named leaves no setting to try."""


def tune(exporter: Exporter, named: RunOptions, options: TuneOptions) -> Tuning:
    """Search, and store the result in the bundle. What is named limits the search."""
    tuner = _Tuner(exporter, named, options)
    found = tuner.search()
    try:
        tuning.store(exporter.bundle, found)
    except OSError as error:
        events.warn(
            f"The tuning is not stored in the bundle ({error.strerror}), so only this command has it."
        )
    return found


def current(exporter: Exporter, objective: str | None = None) -> list[Tuning]:
    """This machine's tunings that still hold, the newest first."""
    wanted = (each for each in tuning.stored(exporter.bundle) if objective in (None, each.objective))
    return [each for each in wanted if holds(exporter, each)]


def holds(exporter: Exporter, found: Tuning) -> bool:
    bundle, budget = exporter.bundle, exporter.budget
    try:
        FEEDS[found.feed].require()
        if tuning.is_current(bundle, found) and found.request["keep_accuracy"] >= budget:
            artifact_for(exporter, found.config)  # which may find the file stale, and remake it
            if tuning.is_current(bundle, found):
                return True
    except (PipeError, OSError):
        pass
    events.note(f"The tuning for {found.objective} is out of date. `pipe tune` renews it.")
    return False


def current_or_new(exporter: Exporter, named: RunOptions, options: TuneOptions) -> Tuning:
    request = _request(exporter, named, options)
    with events.silenced():
        same = [
            each for each in current(exporter, options.objective or THROUGHPUT) if each.request == request
        ]
    return same[0] if same and not exporter.job.inputs.make.force else tune(exporter, named, options)


def _request(exporter: Exporter, named: RunOptions, options: TuneOptions) -> dict[str, Any]:
    files = exporter.bundle.manifest.files
    limits = asdict(named) | {"feeds": exporter.job.inputs.options.feeds}
    return {
        "keep_accuracy": exporter.budget,
        "max_latency_ms": options.max_latency_ms,
        "time_limit_s": DEFAULT_SECONDS if options.time_limit is None else options.time_limit,
        "only": {name: list(values) for name, values in limits.items() if values},
        # With other files or engines to choose from, another may win.
        "among": {name: files[name].sha256 for name in (OnnxVariant("int8", "cpu").file,) if name in files}
        | {"openvino": environment.version("openvino")},
    }


class _Tuner:
    def __init__(self, exporter: Exporter, named: RunOptions, options: TuneOptions) -> None:
        self._exporter, self._bundle, self._options = exporter, exporter.bundle, options
        self._objective = options.objective or THROUGHPUT
        self._judgements: dict[tuple[str, ...], dict[str, Any] | None] = {}
        self._artifacts: dict[Choice, Artifact] = {}
        job, precisions = exporter.job, named.precisions or PRECISIONS
        if not exporter.calibration.is_possible:
            if "fp32" not in precisions:
                raise NothingToTune(
                    f"{precisions[0]} needs real images to be judged on. Add --data or --calibration."
                )
            events.note(
                "With no real images to judge accuracy on, only fp32 is tuned. Add --data or --calibration."
            )
            precisions = ("fp32",)
        for feed in job.inputs.options.feeds:
            FEEDS[feed].require()
        self._space = Space(
            named,
            job.inputs.options.feeds,
            self._bundle.preprocess,
            precisions,
            for_throughput=self._objective == THROUGHPUT,
            starts_small=options.max_latency_ms is not None,
        )

    def search(self) -> Tuning:
        if not (
            starts := [each for each in self._space.starts() if self._exporter.can_give(each.config.engine)]
        ):
            raise NothingToTune("No engine runs with all the settings that are named. Name fewer.")
        starts = self._with_files(starts)
        self._request = _request(self._exporter, self._space.named, self._options)
        self._images = self._timed_images()
        seconds, (height, width) = self._request["time_limit_s"], self._bundle.preprocess.size
        events.begin(f"Tuning for {self._objective}, for up to {seconds:g} s")
        turn = _TINY_TURN_SECONDS if height * width <= _TINY_PIXELS else _TURN_SECONDS
        limits = self._space.for_throughput, self._options.max_latency_ms, turn, time.monotonic() + seconds
        with Race(self._start, self._refuse, *limits) as race:
            race.run(starts)
            if race.leader:
                self._climb(race, self._close_behind(race))
            if not race.leader:
                raise self._why_none(list(race.trials.values()))
            if race.is_too_slow(race.leader):
                raise CheckFailed(
                    f"Nothing tried answers within {self._options.max_latency_ms:g} ms. The quickest, "
                    f"{race.leader.choice}, takes {race.leader.latency_ms(90):.3g} ms at p90. "
                    "Raise --max-latency."
                )
            if not race.has_time:
                events.note("Tuning ended at its time limit. A longer --time-limit may find more.")
            return self._conclude(race.leader, race)

    def _climb(self, race: Race, rivals: list[RunConfig]) -> None:
        """Move along one axis at a time, until no step gains."""

        def other_engines(choice: Choice) -> list[Choice]:
            return [choice.changed(engine=s.engine, device=s.device, precision=s.precision) for s in rivals]

        moved = True
        while moved:
            moved = False
            for axis in (*self._space.axes(), other_engines):
                while race.leader and race.run(axis(race.leader.choice)):
                    moved = True

    def _close_behind(self, race: Race) -> list[RunConfig]:
        def speed(trial: Trial) -> float:
            return statistics.median(trial.rates) if trial.rates else 1 / statistics.median(trial.durations)

        assert race.leader
        bar = _CLOSE_BEHIND * speed(race.leader)
        return [
            trial.choice.config for trial in race.trials.values() if not trial.reason and speed(trial) >= bar
        ]

    def _with_files(self, starts: list[Choice]) -> list[Choice]:
        """Export before the clock starts, and drop the files that are not shown to keep the budget."""
        kept, refusal = [], None
        for choice in starts:
            config, reads = choice.config, ENGINES[choice.config.engine].reads
            try:
                if reads != "weights":
                    target = ENGINES[config.engine].target
                    made = self._exporter.onnx(OnnxVariant.of(config.precision, target, config.input_type))
                    if int8.standing(made.details) != "met":
                        raise CheckFailed(int8.shortfall(made.path.name, made.details))
                kept.append(choice)
            except BadInput:
                raise
            except PipeError as error:
                events.note(f"Tuning leaves out {config.precision}. {error}")
                refusal = error
        if refusal and not kept:
            raise refusal
        return kept

    def _timed_images(self) -> Dataset:
        """Only their decoding bears on the choice, so they may be the ones that are scored."""
        job = self._exporter.job
        images = job.held_out or (job.inputs.calibration or open_data(FAKE)).first_of()
        return images.take(images.stratified_order()[: job.inputs.options.limit or _IMAGES])

    def _start(self, choice: Choice) -> Worker:
        artifact = self._artifacts[choice] = artifact_for(self._exporter, choice.config)
        workers = self._exporter.job.inputs.options.workers
        return Worker(
            Probe, self._bundle.path, choice, artifact.path, self._images, workers, patience=DEFAULT_TIMEOUT
        )

    def _refuse(self, trial: Trial) -> str | None:
        judgement, was_judged = self._judgement(trial), "int8" in self._artifacts[trial.choice].details
        if judgement is None:
            is_safe = trial.choice.config.precision == "fp32"
            return None if is_safe else "Its judging images are gone. Name others with --calibration."
        # A file that met the budget is not lost to the noise of a second look at the same images.
        if judgement["standing"] == "met" or (judgement["standing"] == "unclear" and was_judged):
            return None
        return f"It keeps about {judgement['kept']:.1%} of fp32's top-1, which is short of the budget."

    def _judgement(self, trial: Trial) -> dict[str, Any] | None:
        """Of the engine that would really run, since each computes in its own way."""
        config = trial.choice.config
        key = config.engine, str(config.device), config.precision, trial.choice.feed
        if config.precision != "fp32" and key not in self._judgements:
            assert trial.worker
            try:
                images = self._exporter.calibration.judges
            except Unavailable:
                events.note("The judging images are gone, so only int8's record says that accuracy is kept.")
                self._judgements[key] = self._artifacts[trial.choice].details.get("int8", {}).get("judgement")
            else:
                self._exporter.calibration.record()
                found = self._exporter.int8.judge(trial.worker.call("logits", images))
                self._judgements[key] = found.to_json(self._request["keep_accuracy"])
        return self._judgements.get(key)

    def _why_none(self, trials: list[Trial]) -> PipeError:
        kind = CheckFailed if any(self._judgements.values()) else PipeError
        return kind(f"No setting that was tried can be used. {trials[0].choice}: {trials[0].reason}")

    def _conclude(self, leader: Trial, race: Race) -> Tuning:
        assert leader.worker
        trials = [
            {
                "id": str(trial.choice),
                "fed_images_per_s": statistics.median(trial.rates) if trial.rates else None,
                "p50_ms": trial.latency_ms(50),
                "reason": trial.reason or ("It is over --max-latency." if race.is_too_slow(trial) else None),
            }
            for trial in race.trials.values()
        ]
        return Tuning(
            self._objective,
            leader.choice.config,
            leader.choice.feed,
            self._artifacts[leader.choice].path.relative_to(self._bundle.path).as_posix(),
            statistics.median(leader.rates or [leader.worker.call("images_per_s", race.turn_seconds)]),
            clock.percentiles_ms(leader.durations or leader.worker.call("durations", race.turn_seconds)),
            leader.worker.call("startup_seconds"),
            self._judgement(leader),
            self._request,
            trials,
        )
