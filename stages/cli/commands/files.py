"""The commands that write ONNX files and engines."""

from pipeline.bundle import Bundle
from stages import build, export
from stages.cli import advice, flags, render
from stages.cli.flags import (
    BundleFlags,
    MakeFlags,
    RunFlags,
    one,
)
from stages.cli.terminal import Terminal
from stages.job import Inputs, Job
from stages.options import DataOptions, device_for


def export_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    precision: flags.Precision = None,
    input_type: flags.InputType = None,
    data: flags.Data = None,
    skip_bad: flags.SkipBad = False,
    make: MakeFlags,
) -> None:
    """Write ONNX files, each checked against the reference, and int8 against the accuracy budget.

    Example: pipe export --precision fp16,int8 --calibration photos/train
    """
    options = RunFlags(precision=precision, input_type=input_type).options()
    job = Job(inputs=Inputs(DataOptions(data, skip_bad=skip_bad), make.options()), bundle=bundle.open())
    _conclude_files(terminal, job.bundle, export.export(job, options.precisions, options.input_types))


def build_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    precision: flags.Precision = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    input_type: flags.InputType = None,
    data: flags.Data = None,
    skip_bad: flags.SkipBad = False,
    make: MakeFlags,
) -> None:
    """Build TensorRT engines.

    Example: pipe build --precision fp16 --batch-size 1,32
    """
    options = RunFlags(
        device=device, precision=precision, batch_size=batch_size, input_type=input_type
    ).options()
    job = Job(inputs=Inputs(DataOptions(data, skip_bad=skip_bad), make.options()), bundle=bundle.open())
    gpu = device_for("trt", one("--device", options.devices))
    built = build.build(job, options.precisions, options.batch_sizes, gpu, options.input_types)
    _conclude_files(terminal, job.bundle, built)


def _conclude_files(terminal: Terminal, bundle: Bundle, artifacts: list[export.Artifact]) -> None:
    render.artifacts(terminal, bundle, artifacts)
    if error := export.budget_error(artifacts):
        raise error
    advice.next_steps(terminal, bundle)
