"""The commands that write ONNX files, engines and packs."""

from pathlib import Path
from typing import Annotated

from pipeline.bundle.store import Bundle
from pipeline.engines.base import STANDALONE
from stages import build, export, pack
from stages.cli import advice, flags, render
from stages.cli.benchmark_output import print_artifacts
from stages.cli.flags import (
    BundleFlags,
    MakeFlags,
    OnnxFlags,
    RunFlags,
    option,
    switch,
)
from stages.cli.terminal import Terminal
from stages.common.artifacts import Artifact, budget_error
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DataOptions, Destination, device_for, one


def export_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    precision: flags.Precision = None,
    input_type: flags.InputType = None,
    data: flags.DatasetSplits = None,
    skip_bad: flags.SkipBad = False,
    make: OnnxFlags,
) -> None:
    """Write ONNX files, each checked against the reference, and int8 against the accuracy budget.

    Example: pipe export --precision fp16,int8 --calibration photos/train
    """
    options = RunFlags(precision=precision, input_type=input_type).options()
    context = Context(
        inputs=Inputs(DataOptions(data, skip_bad=skip_bad), make.options()), bundle=bundle.open(terminal)
    )
    _conclude_files(terminal, context.bundle, export.export(context, options.precisions, options.input_types))


def build_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    precision: flags.Precision = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    input_type: flags.InputType = None,
    data: flags.DatasetSplits = None,
    skip_bad: flags.SkipBad = False,
    make: MakeFlags,
) -> None:
    """Build TensorRT engines.

    Example: pipe build --precision fp16 --batch-size 1,32
    """
    options = RunFlags(
        device=device, precision=precision, batch_size=batch_size, input_type=input_type
    ).options()
    context = Context(
        inputs=Inputs(DataOptions(data, skip_bad=skip_bad), make.options()), bundle=bundle.open(terminal)
    )
    gpu = device_for("trt", one("--device", options.devices))
    built = build.build(context, options.precisions, options.batch_sizes, gpu, options.input_types)
    _conclude_files(terminal, context.bundle, built)


def pack_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    target: Annotated[str, option("TARGET", "standalone or triton. Default: standalone.")] = STANDALONE,
    out: Annotated[Path | None, option("DIR", "Where the pack goes. Default: under artifacts/.")] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace the pack that is there.")] = False,
    objective: flags.Objective = None,
    engine: Annotated[str | None, option("ENGINE", "ort or openvino; for Triton, trt or ort.")] = None,
    device: Annotated[str | None, option("DEVICE", "What production runs on: cpu, cuda or dml.")] = None,
    precision: flags.Precision = None,
    batch_size: flags.BatchSize = None,
    input_type: flags.InputType = None,
    with_plan: Annotated[bool, switch("--with-plan", "For Triton, add a plan built on this GPU.")] = False,
    data: flags.DatasetSplits = None,
    skip_bad: flags.SkipBad = False,
    make: MakeFlags,
) -> None:
    """Write what production needs, with a model card.

    With no --precision, it takes the fastest measured row that kept the accuracy, or else fp32.

    Example: pipe pack --target triton --precision fp16 --out model-repository
    """
    running = RunFlags(engine, device, precision, batch_size, input_type=input_type).options()
    goal, place = flags.TuneFlags(objective).options().objective, Destination(out, overwrite)
    options = pack.PackOptions(target.lower(), running, goal, with_plan, place)
    context = Context(
        inputs=Inputs(DataOptions(data, skip_bad=skip_bad), make.options()), bundle=bundle.open(terminal)
    )
    made, error = pack.pack(context, options)
    render.pack(terminal, made)
    if error:
        raise error


def _conclude_files(terminal: Terminal, bundle: Bundle, artifacts: list[Artifact]) -> None:
    print_artifacts(terminal, bundle, artifacts)
    if error := budget_error(artifacts):
        raise error
    advice.next_steps(terminal, bundle)
