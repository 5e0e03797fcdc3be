"""`pipe run`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline import workspace
from pipeline.data import DIGITS, open_data
from pipeline.errors import BadInput
from stages import load, run, train
from stages.cli import flags, render
from stages.cli.commands.measuring import conclude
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
from stages.job import Inputs, Job
from stages.options import DEFAULT_TIMEOUT, Selection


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
    tune_options, selection = tuning.options(), Selection(everything, strict=strict, timeout=timeout)
    require_writable(save)
    inputs = Inputs(data.options(), make.options())
    if source and bundle:
        raise BadInput(f"Both {source} and --bundle {bundle} are named. Name one.")
    named, model_args = bundle or (Path(source) if source else None), flags.model_args(model_arg)
    if named and not training.resume:
        flags.refuse("only when pipe trains", **vars(training))
    if named is None or training.resume:
        flags.refuse("only to a model that is loaded", labels=labels, **vars(file))
        if data.split and data.data is None and not training.resume:
            open_data(DIGITS).split(data.split)  # a slip is answered before the training
        trained = train.train(
            training.options(
                named,
                batch_size=_if_single(tuple(size for size in options.batch_sizes if size > 1)),
                precision=None,
                data=data.data,
                arch=arch,
                model_args=model_args,
                limit=data.limit,
                feed=_if_single(inputs.options.feeds),
                workers=data.workers,
                skip_bad=data.skip_bad,
                keeps_finished=True,
                device=max(
                    (name for name in options.devices if name.startswith(("cpu", "cuda"))), default=None
                ),
                threads=_if_single(options.threads),
                preprocess=changes,
                destination=destination.options(),
            )
        )
        if trained is None:
            return
        opened = trained
    elif bundle or workspace.is_bundle(workspace.locate(named)):
        given = (
            {"arch": arch, "model_arg": model_arg, "labels": labels}
            | vars(file)
            | vars(preprocess)
            | vars(destination)
        )
        flags.refuse("only to a new bundle", **given)
        opened = workspace.open_bundle(named)
    else:
        opened = load.load(
            str(source),
            load.LoadOptions(
                arch, labels, data.data, changes, destination.options(), model_args, **vars(file)
            ),
        )
    render.bundle(terminal, opened)
    done = run.run(Job(opened, inputs), options, timing_options, tune_options, selection)
    terminal.fields["tuning"] = done.tuning and done.tuning.to_json()
    conclude(terminal, opened, done.outcome, save, done.artifacts, done.report)


def _if_single(values: tuple[flags.T, ...]) -> flags.T | None:
    """On `run`, one value governs training too, and a list only the benchmark."""
    return values[0] if len(values) == 1 else None
