"""`pipe run`: every stage, from a model or from data to the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline import events
from pipeline.data.sources import DIGITS, open_data
from pipeline.engines.base import DEFAULT_BATCH_SIZE
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import BadInput, PipeError, Unavailable, most_severe
from pipeline.results.result_files import Stored
from pipeline.results.tuning import Tuning
from pipeline.system.devices import CUDA, Device
from stages import report, tune
from stages.bench import Outcome, compare_rows
from stages.build import plan
from stages.common.context import Job
from stages.common.exporter import Artifact, Exporter, budget_error
from stages.common.options import AUTO, DataOptions, RowFilter, RunOptions, Timing, TuneOptions
from stages.train import TrainOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    artifacts: list[Artifact]
    tuning: Tuning | None
    outcome: Outcome
    report: Path | None


def run(job: Job, options: RunOptions, timing: Timing, tuning: TuneOptions, selection: RowFilter) -> Run:
    """Export, build, tune, benchmark and report. A step that fails is reported, and the rest goes on."""
    exporter, errors = Exporter(job, calibrates_on_data=True), []

    def attempt(step: Callable[..., T], *arguments: object) -> list[T]:
        try:
            return [step(*arguments)]
        except BadInput:
            raise
        except PipeError as error:
            events.warn(str(error))
            errors.append(error)
            return []

    forms = exporter.forms(options.precisions, options.input_types)
    artifacts = [made for form in forms for made in attempt(exporter.onnx, form)]
    if missed := budget_error(artifacts):
        events.warn(str(missed))
        errors += [missed] if "int8" in options.precisions else []
    if gpu := _gpu_to_build_for(options):
        for form in (form for form in forms if form.target != "cpu"):
            for size in options.batch_sizes or [DEFAULT_BATCH_SIZE]:
                artifacts += attempt(plan, exporter, form.precision, size, gpu, form.input_type)
    job.remember_data()
    tunings = []
    try:
        tunings = [] if tuning.time_limit == 0 else [tune.current_or_new(exporter, options, tuning)]
    except PipeError as error:
        if isinstance(error, BadInput) and not isinstance(error, tune.NothingToTune):
            raise
        events.warn(f"Nothing is tuned. {error}")
        # The rows tell of all else that can stop it.
        errors += [error] if tuning.max_latency_ms else []
    outcome = compare_rows("run", exporter, options, timing, tunings, selection)
    page = report.write([Stored(outcome.result, outcome.saved_as, job.bundle)]) if outcome.saved_as else None
    outcome = replace(outcome, error=most_severe([outcome.error, *errors]))
    return Run(artifacts, next(iter(tunings), None), outcome, page)


def training_for(training: TrainOptions, data: DataOptions, running: RunOptions) -> TrainOptions:
    """One value of a flag governs the training too, and a list only the benchmark."""

    def single(values: Sequence[T]) -> T | None:
        return values[0] if len(values) == 1 else None

    if data.split and data.data is None and not training.resume:
        open_data(DIGITS).split(data.split)  # a slip is answered before the training
    size = single([size for size in running.batch_sizes if size > 1])
    devices = [name for kind in ("cuda", "cpu") for name in running.devices if name.startswith(kind)]
    return replace(
        training,
        data=data.data,
        limit=data.limit,
        feed=single(data.feeds),
        workers=data.workers,
        skip_bad=data.skip_bad,
        chosen=training.chosen | ({"batch_size": size} if size else {}),
        device=next(iter(devices), None),
        threads=single(running.threads),
        keeps_finished=True,
    )


def _gpu_to_build_for(options: RunOptions) -> Device | None:
    may_use_gpu = not options.devices or any(name.startswith(("cuda", AUTO)) for name in options.devices)
    if "trt" not in options.engines and (options.engines or not may_use_gpu):
        return None
    gpu = next((Device.parse(name) for name in options.devices if name.startswith("cuda")), CUDA)
    try:
        tensorrt_library.target(gpu)
    except Unavailable as error:
        events.note(f"Built no TensorRT engine. {error}")
        return None
    return gpu
