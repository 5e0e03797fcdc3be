"""`pipe run`: tune, benchmark and report. It makes only the files that the tuner and the rows need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import targets_for
from pipeline.data.sources import DIGITS, open_data
from pipeline.errors import BadInput, CheckFailed, PipeError, attempt, most_severe
from pipeline.results.result_files import Stored
from pipeline.results.tuning import LATENCY, Tuning
from stages import bench, load, report, train, tune
from stages.common.artifacts import Artifact, check_budgets
from stages.common.context import Context
from stages.common.declarations import OptionValues, options_of
from stages.common.inputs import Inputs
from stages.common.options import AUTO, DataOptions, RowFilter, RunOptions, Timing, TuneOptions
from stages.compress import CompressOptions, Findings
from stages.compress.options import DISTILL, METHODS, RESIZE
from stages.train import TrainOptions

T = TypeVar("T")

_TRAIN_OPTIONS = options_of(TrainOptions)
_LOAD_OPTIONS = options_of(load.LoadOptions)
# The benchmark's options are left out: `training_for` decides which of them also apply to training.
TRAINING_OPTIONS = _TRAIN_OPTIONS - options_of(DataOptions, RunOptions, TuneOptions)
_ONLY_TO_TRAIN = TRAINING_OPTIONS - _LOAD_OPTIONS
_ONLY_TO_LOAD = _LOAD_OPTIONS - _TRAIN_OPTIONS


@dataclass(frozen=True)
class Run:
    artifacts: list[Artifact]
    tuning: Tuning | None
    outcome: bench.Outcome
    report: Path | None


def run(
    context: Context, options: RunOptions, timing: Timing, tune_options: TuneOptions, row_filter: RowFilter
) -> Run:
    """A file or row that fails is reported, and the rest go on."""
    context = context.calibrating_on_data(keeps_stored_options=True)
    # Unusable calibration images, and classes that do not match, fail before the long work.
    context.precisions_to_make(context.artifacts.narrow(options.precisions))
    targets_for(context.bundle, context.data.test_set_or_fake)
    context.data.remember()

    tuning, tuning_error = _tune(context, options, tune_options)
    if tuning and context.original is not context:  # the comparison is fair only if both are tuned
        events.note("The original is tuned too.")
        _tune(context.original, options, tune_options)
    tunings = [tuning] if tuning else []
    outcome = bench.measure_rows("run", context, options, timing, tunings, row_filter)
    page = None
    if outcome.saved_as:
        page = report.write([Stored(outcome.result, outcome.saved_as, context.bundle)])

    artifacts = context.artifacts.provided()
    # A missed budget fails the command only for a precision that was asked for by name.
    missed_budget = check_budgets([made for made in artifacts if made.precision in options.precisions])
    error = most_severe([outcome.error, missed_budget, tuning_error, *context.artifacts.failures()])
    return Run(artifacts, tuning, replace(outcome, error=error), page)


def compress_first(
    bundle: Bundle, inputs: Inputs, options: CompressOptions, named: RunOptions, goal: TuneOptions
) -> Findings | None:
    """Search as `pipe compress` does. If the images are too few, the run goes on with the original."""
    from stages.compress.stage import compress  # which imports torch

    if (goal.objective == LATENCY or goal.max_latency_ms) and options.methods == METHODS:
        events.note("Left out cascades, since their worst latency is above the original's.")
        options = replace(options, methods=(RESIZE, DISTILL))
    running = RunOptions(
        engines=named.engines, devices=named.devices, precisions=named.precisions, threads=named.threads
    )
    try:
        return compress(bundle, inputs, options, running)
    except CheckFailed as error:
        events.warn(f"The model is not compressed. {error}")
        return None


def _tune(
    context: Context, options: RunOptions, tune_options: TuneOptions
) -> tuple[Tuning | None, PipeError | None]:
    """Return the tuning, and an error if its absence should fail the command."""
    if tune_options.time_limit == 0:
        return None, None
    failure: PipeError | None
    try:
        with attempt() as tuning_attempt:
            return tune.current_or_new(context, options, tune_options), None
        failure = tuning_attempt.error
    except tune.NothingToTune as error:
        failure = error
    events.warn(f"Tuning is skipped. {failure}")
    # Any cause but a missed --max-latency also shows in the rows, which report it.
    return None, failure if tune_options.max_latency_ms else None


def train_or_load(source: str | None, bundle: Path | None, values: OptionValues) -> Bundle | None:
    """Return the bundle to start from. It is trained if no model is named, or with --resume.

    Under torchrun, only rank 0 gets the trained bundle.
    """
    if source and bundle:
        raise BadInput(f"Both {source} and --bundle {bundle} are named. Name one.")
    model = Path(source) if source else bundle
    if model and not values.get("resume"):
        values.reject(_ONLY_TO_TRAIN, "only when pipe trains")
        return load.open_or_load(source or str(model), values.build(load.LoadOptions), is_bundle=bool(bundle))

    values.reject(_ONLY_TO_LOAD, "only to a model that is loaded")
    training = values.only(TRAINING_OPTIONS).build(TrainOptions, resume_from=model)
    if training.pretrained == AUTO:  # no configuration can meet a latency that the backbone cannot
        training = replace(training, max_latency_ms=values.get("max_latency"))
    return train.train(training_for(training, values.build(DataOptions), values.build(RunOptions)))


def training_for(training: TrainOptions, data: DataOptions, running: RunOptions) -> TrainOptions:
    """Apply the benchmark's options to the training. A single value applies to both, and a list does not."""
    if data.split and data.data is None and not training.resume:
        open_data(DIGITS).split(data.split)  # an unknown split fails now, not after the training
    batch_size = _single([size for size in running.batch_sizes if size > 1])
    chosen = training.given_settings | {"batch_size": batch_size} if batch_size else training.given_settings
    devices = [name for kind in ("cuda", "cpu") for name in running.devices if name.startswith(kind)]
    return replace(
        training,
        data=data.data,
        columns=data.columns,
        limit=data.limit,
        feed=_single(data.feeds),
        workers=data.workers,
        skip_bad=data.skip_bad,
        given_settings=chosen,
        device=devices[0] if devices else None,
        threads=_single(running.threads),
        keeps_finished=True,
    )


def _single(values: Sequence[T]) -> T | None:
    return values[0] if len(values) == 1 else None
