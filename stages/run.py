"""`pipe run`: every stage, from a model or from data to the table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pipeline import events, tensorrt_library
from pipeline.convert.contract import FORMS
from pipeline.devices import CUDA, Device
from pipeline.engines import DEFAULT_BATCH_SIZE
from pipeline.errors import BadInput, PipeError, Unavailable
from stages.bench import Outcome, compare_rows
from stages.build import plan
from stages.export import Artifact, Exporter
from stages.job import Job
from stages.options import RunOptions, Timing


@dataclass(frozen=True)
class Run:
    artifacts: list[Artifact]
    outcome: Outcome


def run(job: Job, options: RunOptions, timing: Timing, *, everything: bool = False) -> Run:
    """Export, build and benchmark. A file that cannot be made is reported, and the rest goes on."""
    exporter = Exporter(job, calibrates_on_data=True)
    precisions = exporter.resolve(options.precisions)
    steps: list[Callable[[], Artifact]] = [
        partial(exporter.onnx, form) for form in FORMS if form.precision in precisions
    ]
    if gpu := _gpu_to_build_for(options):
        sizes = options.batch_sizes or [DEFAULT_BATCH_SIZE]
        steps += [partial(plan, exporter, precision, size, gpu) for precision in precisions for size in sizes]
    artifacts, errors = [], []
    for step in steps:
        try:
            artifacts.append(step())
        except BadInput:
            raise
        except PipeError as error:
            events.warn(str(error))
            errors.append(error)
    job.remember_data()
    outcome = compare_rows("run", exporter, options, timing, everything=everything)
    return Run(artifacts, replace(outcome, error=outcome.error or next(iter(errors), None)))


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
