"""`pipe tune`: start from a guess for each engine and precision, then hill-climb from the fastest."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any

from pipeline import events
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE, open_data
from pipeline.engines import cascade
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.errors import BadInput, CheckFailed, PipeError, Unavailable, attempt
from pipeline.feeds.reduced import has_large_jpegs
from pipeline.feeds.registry import FEEDS
from pipeline.measure import clock
from pipeline.precisions.registry import FP32, PRECISIONS
from pipeline.precisions.variants import all_variants
from pipeline.results import tuning
from pipeline.results.tuning import THROUGHPUT, Tuning
from pipeline.runtime.session import EngineSession, start_session
from pipeline.system import environment
from pipeline.system.worker import Worker
from stages.common import budget, tunings
from stages.common.context import Context
from stages.common.options import DEFAULT_TIMEOUT, DEFAULT_TUNING_SECONDS, RunOptions, TuneOptions
from stages.tune.accuracy import AccuracyCheck
from stages.tune.search import Search, Trial
from stages.tune.space import Candidate, SearchSpace

_TIMING_IMAGES = 512
_ROUND_SECONDS = 0.5
# Thousands of images this small pass in a short round.
_TINY_PIXELS = 64 * 64
_TINY_ROUND_SECONDS = 0.1
_RUNNER_UP_SHARE = 0.7  # an engine that starts this close to the best is tried again as the search moves


class NothingToTune(BadInput):
    """The options that were named leave no configuration to try."""


def tune(context: Context, named: RunOptions, options: TuneOptions) -> Tuning:
    """Search within the values that were named, and store the result in the bundle."""
    tuner = _Tuner(context, named, options)
    result = tuner.run()
    tuner.store(result)
    return result


def current_or_new(context: Context, named: RunOptions, options: TuneOptions) -> Tuning:
    """Return the stored tuning if the same search found it and it is current. Otherwise, tune."""
    tuner = _Tuner(context, named, options)

    def is_same_search(stored: Tuning) -> bool:
        return _is_same_request(stored.request, tuner.request) and not _has_new_validation_set(
            context, stored
        )

    if not context.options.force:
        with events.silenced():
            reusable = tunings.current(context, tuner.objective, is_same_search)
        if reusable:
            return reusable[0]
    result = tuner.run()
    try:
        tuner.store(result)
    except OSError as error:
        events.warn(
            f"The tuning cannot be stored in the bundle ({error.strerror}), so only this command uses it."
        )
    return result


def likely_fastest(context: Context, named: RunOptions) -> Candidate:
    """Return the stored tuning for throughput if nothing is named, or else the tuner's first guess."""
    is_free = named == RunOptions() and not context.data_options.feeds
    stored = tunings.for_inference(context, THROUGHPUT) if is_free else None
    if stored:
        return Candidate(stored.config, stored.feed)
    return next(_usable_starting_points(context, _search_space(context, named, TuneOptions())))


class _Tuner:
    def __init__(self, context: Context, named: RunOptions, options: TuneOptions) -> None:
        """Exports the files to try, so that this is not counted against the time limit."""
        self._context = context
        self._max_latency_ms = options.max_latency_ms
        self._accuracy = AccuracyCheck(context)
        self.objective = options.objective or THROUGHPUT
        self._space = _search_space(context, named, options)
        self._starting_points = list(_usable_starting_points(context, self._space))
        self.request = _describe_request(context, named, options)

    def run(self) -> Tuning:
        seconds = self.request["time_limit_s"]
        events.begin(f"Tuning for {self.objective}, for up to {seconds:g} s")
        is_tiny = math.prod(self._context.bundle.preprocess.size) <= _TINY_PIXELS
        with Search(
            self._start,
            self._accuracy.rejection,
            self._space.for_throughput,
            self._max_latency_ms,
            round_seconds=_TINY_ROUND_SECONDS if is_tiny else _ROUND_SECONDS,
            deadline=time.monotonic() + seconds,
        ) as search:
            search.try_candidates(self._starting_points)
            self._hill_climb(search)
            return self._describe(self._require_winner(search), search)

    def store(self, result: Tuning) -> None:
        tuning.store(self._context.bundle, result, self._accuracy.validation_set)

    def _hill_climb(self, search: Search) -> None:
        runners_up = _runners_up(search)

        def vary_engine(candidate: Candidate) -> list[Candidate]:
            return [
                candidate.with_config(engine=other.engine, device=other.device, precision=other.precision)
                for other in runners_up
            ]

        search.climb([*self._space.axes(), vary_engine])

    def _require_winner(self, search: Search) -> Trial:
        best = search.best
        if best is None:
            first = next(iter(search.trials.values()))
            error_type = CheckFailed if self._accuracy.has_estimates else PipeError
            raise error_type(
                f"No configuration that was tried can be used. {first.candidate}: {first.rejection}"
            )
        if search.is_too_slow(best):
            raise CheckFailed(
                f"No configuration that was tried answers within {self._max_latency_ms:g} ms. The quickest, "
                f"{best.candidate}, takes {best.latency_ms(90):.3g} ms at p90. Raise --max-latency."
            )
        if not search.has_time:
            events.note(
                "Tuning stopped at its time limit. A longer --time-limit may find a faster configuration."
            )
        return best

    @cached_property
    def _timing_images(self) -> Dataset:
        """Only their decoding time affects the choice, so using test images is no data leakage."""
        context = self._context
        images = context.data.test_set or (context.inputs.calibration or open_data(FAKE)).first_of()
        return images.take(images.stratified_order()[: context.data_options.limit or _TIMING_IMAGES])

    def _start(self, candidate: Candidate) -> Worker[EngineSession]:
        spec = self._context.session_spec(candidate.config, candidate.feed, self._timing_images)
        return start_session(spec, DEFAULT_TIMEOUT)

    def _describe(self, best: Trial, search: Search) -> Tuning:
        assert best.worker
        best.worker.call(EngineSession.warm_up)
        # The search measured only what its objective needs.
        rates = best.rates or [best.worker.call(EngineSession.end_to_end_rate, search.round_seconds)]
        latencies = best.latencies or best.worker.call(EngineSession.batch_latencies, search.round_seconds)
        artifact = self._context.artifacts.for_config(best.candidate.config)
        return Tuning(
            objective=self.objective,
            config=best.candidate.config,
            feed=best.candidate.feed,
            file=artifact.path.relative_to(self._context.bundle.path).as_posix(),
            fed_images_per_s=statistics.median(rates),
            latency_ms=clock.percentiles_ms(latencies),
            startup_s=best.worker.call(EngineSession.startup_seconds),
            judgement=self._accuracy.estimate(best),
            request=self.request,
            trials=[_describe_trial(trial, search) for trial in search.trials.values()],
        )


def _search_space(context: Context, named: RunOptions, options: TuneOptions) -> SearchSpace:
    for feed in context.data_options.feeds:
        FEEDS[feed].require()
    return SearchSpace(
        named,
        context.data_options.feeds,
        context.bundle.preprocess,
        _checkable_precisions(context, named),
        for_throughput=options.objective in (None, THROUGHPUT),
        has_latency_limit=options.max_latency_ms is not None,
        batch_factor=cascade.BATCH_RATIO if context.bundle.manifest.compression else 1,
        has_large_jpegs=_has_large_validation_images(context.original),
    )


def _has_large_validation_images(context: Context) -> bool:
    test_set = context.data.test_set  # asked first, since choosing the validation set reads many files
    if test_set is None or not has_large_jpegs(test_set, context.bundle.preprocess):
        return False
    try:
        return has_large_jpegs(context.calibration.validation_set, context.bundle.preprocess)
    except Unavailable:
        return False


def _checkable_precisions(context: Context, named: RunOptions) -> tuple[str, ...]:
    """Return the precisions to try. Any but fp32 needs real images to check its accuracy on."""
    precisions = tuple(context.artifacts.narrow(named.precisions) or PRECISIONS)
    compression = context.bundle.manifest.compression
    if compression and not named.precisions:  # a narrower one would spend a budget that is spent already
        min_bits = PRECISIONS.get(compression.precision, FP32).bits
        precisions = tuple(name for name in precisions if PRECISIONS[name].bits >= min_bits)
    if context.calibration.is_possible or precisions == ("fp32",):
        return precisions
    if "fp32" not in precisions:
        raise NothingToTune(
            f"{precisions[0]} needs real images to check its accuracy on. Add --data or --calibration."
        )
    events.note(
        "There are no real images to check accuracy on, so only fp32 is tuned. Add --data or --calibration."
    )
    return ("fp32",)


def _usable_starting_points(context: Context, space: SearchSpace) -> Iterator[Candidate]:
    """Export each starting point's file, and leave out those that are not shown to keep the budget."""
    candidates = [point for point in space.starting_points() if context.supports(point.config.engine)]
    if not candidates:
        raise NothingToTune("No engine can be tuned with all the options that were named. Name fewer.")
    has_usable = False
    last_error = None
    for candidate in candidates:
        with attempt() as outcome:
            _require_file_within_budget(context, candidate.config)
        if outcome.error:
            events.note(f"Tuning leaves out {candidate.config.precision}. {outcome.error}")
            last_error = outcome.error
        else:
            has_usable = True
            yield candidate
    if last_error and not has_usable:
        raise last_error


def _require_file_within_budget(context: Context, config: RunConfig) -> None:
    if ENGINES[config.engine].reads == "weights":
        return
    for stage in context.stages:
        artifact = stage.artifacts.onnx(stage.artifacts.variant_for(config))
        if budget.status(artifact.precision, artifact.details) != "met":
            raise CheckFailed(
                budget.describe_shortfall(artifact.path.name, artifact.precision, artifact.details)
            )


def _runners_up(search: Search) -> list[RunConfig]:
    def speed(trial: Trial) -> float:
        return statistics.median(trial.rates) if trial.rates else 1 / statistics.median(trial.latencies)

    if search.best is None:
        return []
    min_speed = _RUNNER_UP_SHARE * speed(search.best)
    return [
        trial.candidate.config
        for trial in search.trials.values()
        if not trial.rejection and speed(trial) >= min_speed
    ]


def _describe_trial(trial: Trial, search: Search) -> dict[str, Any]:
    reason = trial.rejection
    if reason is None and search.is_too_slow(trial):
        reason = "It is over --max-latency."
    return {
        "id": str(trial.candidate),
        "fed_images_per_s": statistics.median(trial.rates) if trial.rates else None,
        "p50_ms": trial.latency_ms(50),
        "reason": reason,
    }


def _describe_request(context: Context, named: RunOptions, options: TuneOptions) -> dict[str, Any]:
    limits = asdict(named) | {"feeds": context.data_options.feeds}
    return {
        "keep_accuracy": context.options.keep_accuracy,
        "max_latency_ms": options.max_latency_ms,
        "time_limit_s": DEFAULT_TUNING_SECONDS if options.time_limit is None else options.time_limit,
        "only": {name: list(values) for name, values in limits.items() if values},
        "among": _available_choices(context),
    }


def _available_choices(context: Context) -> dict[str, str | None]:
    """Identify the calibrated files and the optional engines. If they change, another may be fastest."""
    records = context.bundle.manifest.files
    choices: dict[str, str | None] = {}
    for variant in all_variants():
        is_calibrated = PRECISIONS[variant.precision].needs_calibration
        if is_calibrated and variant.target != "tensorrt" and variant.file in records:
            choices[variant.file] = records[variant.file].sha256
    for name, engine in ENGINES.items():
        if engine.is_optional:
            choices[name] = environment.version(engine.library) if engine.library else "registered"
    return choices


def _is_same_request(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """An engine that is not installed counts the same as one that an earlier release did not have."""

    def without_missing_engines(request: dict[str, Any]) -> dict[str, Any]:
        installed = {name: version for name, version in request["among"].items() if version}
        return request | {"among": installed}

    return without_missing_engines(stored) == without_missing_engines(wanted)


def _has_new_validation_set(context: Context, stored: Tuning) -> bool:
    """Whether this command names other validation images than those that the tuning was checked on."""
    checked_on = tuning.validation_digests(context.bundle, stored)
    if not checked_on or not context.calibration.is_named:
        return False
    return checked_on != set(context.calibration.validation_set.digests)
