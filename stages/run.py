"""`pipe run`: every stage, from a model or from data to the table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline import events, tensorrt_library
from pipeline.devices import CUDA, Device
from pipeline.engines import DEFAULT_BATCH_SIZE
from pipeline.errors import BadInput, PipeError, Unavailable
from pipeline.result_files import Stored
from pipeline.tuning import Tuning
from stages import report, tune
from stages.bench import Outcome, compare_rows
from stages.build import plan
from stages.export import Artifact, Exporter, budget_error
from stages.job import Job
from stages.options import RunOptions, Selection, Timing, TuneOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    artifacts: list[Artifact]
    tuning: Tuning | None
    outcome: Outcome
    report: Path | None


def run(job: Job, options: RunOptions, timing: Timing, tuning: TuneOptions, selection: Selection) -> Run:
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
    gravest = outcome.error or next(iter(errors), None)
    return Run(artifacts, next(iter(tunings), None), replace(outcome, error=gravest), page)


def _gpu_to_build_for(options: RunOptions) -> Device | None:
    if options.engines and "trt" not in options.engines:
        return None
    gpu = next((Device.parse(name) for name in options.devices if name.startswith("cuda")), CUDA)
    try:
        tensorrt_library.target(gpu)
    except Unavailable as error:
        events.note(f"Built no TensorRT engine. {error}")
        return None
    return gpu
