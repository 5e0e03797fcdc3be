"""`pipe run`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.errors import BadInput, reject_flags
from stages import load, run, train
from stages.cli import flags, render
from stages.cli.benchmark_output import print_benchmark
from stages.cli.flags import (
    DataFlags,
    DestinationFlags,
    MakeFlags,
    PreprocessFlags,
    RunFlags,
    SourceFlags,
    TimingFlags,
    TuneFlags,
    require_writable,
)
from stages.cli.terminal import Terminal
from stages.cli.training_flags import TrainingFlags
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DEFAULT_TIMEOUT, RowFilter


def run_command(
    terminal: Terminal,
    *,
    source: Annotated[
        str | None,
        typer.Argument(metavar="SOURCE", help="What `pipe load` takes, or a bundle."),
    ] = None,
    bundle: Annotated[Path | None, flags.option("DIR", "A bundle to start from, in place of SOURCE.")] = None,
    data: DataFlags,
    config: flags.Config = None,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    file: SourceFlags,
    labels: flags.Labels = None,
    training: TrainingFlags,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
    make: MakeFlags,
    running: RunFlags,
    tuning: TuneFlags,
    timing: TimingFlags,
    everything: flags.Everything = False,
    strict: flags.Strict = False,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    save: flags.Save = None,
) -> None:
    """Train or load, export, build, tune, benchmark and report.

    With no SOURCE it trains first, on --data or else on the built-in digits. --time-limit 0 skips tuning.

    Example: pipe run timm/resnet50.a1_in1k --data imagenet/
    """
    options, timing_options, changes = running.options(), timing.options(), preprocess.options()
    tune_options, selection = tuning.options(), RowFilter(everything, strict=strict, timeout=timeout)
    require_writable(save)
    inputs = Inputs(data.options(), make.options())
    if source and bundle:
        raise BadInput(f"Both {source} and --bundle {bundle} are named. Name one.")
    named, model_args = bundle or (Path(source) if source else None), flags.model_args(model_arg)
    if named and not training.resume:
        reject_flags("only when pipe trains", **vars(training))
    if named is None or training.resume:
        reject_flags("only to a model that is loaded", labels=labels, **vars(file))
        asked = training.options(
            named,
            None,
            None,
            arch=arch,
            model_args=model_args,
            preprocess=changes,
            destination=destination.options(),
        )
        if (opened := train.train(run.training_for(asked, inputs.data_options, options))) is None:
            return
    else:
        loading = load.LoadOptions(
            arch, labels, data.data, changes, destination.options(), model_args, **vars(file)
        )
        opened = load.open_or_load(source or str(named), loading, is_bundle=bool(bundle))
    render.bundle(terminal, opened)
    done = run.run(Context(opened, inputs), options, timing_options, tune_options, selection)
    terminal.fields["tuning"] = done.tuning and done.tuning.to_json()
    print_benchmark(terminal, opened, done.outcome, save, done.artifacts, done.report)
