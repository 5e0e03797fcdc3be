"""The commands. Each turns flags into a stage's options, calls the stage, and shows its result."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from pipeline import environment, workspace
from pipeline.bundle import Bundle
from pipeline.data import DIGITS, open_data
from pipeline.engines import DEFAULT_BATCH_SIZE, Setting
from pipeline.errors import BadInput, PipeError, flag_of, require_range
from pipeline.files import write_json
from pipeline.preprocess import FLOAT32
from stages import bench, build, doctor, export, load, predict, run, summary, train, tune
from stages.cli import advice, flags, predictions, render
from stages.cli.flags import (
    BundleFlags,
    DataFlags,
    DestinationFlags,
    MakeFlags,
    PreprocessFlags,
    RunFlags,
    SelectionFlags,
    TimingFlags,
    TuneFlags,
    one,
)
from stages.cli.terminal import Terminal
from stages.cli.training_flags import TrainingFlags
from stages.job import Inputs, Job
from stages.options import DataOptions, RunOptions, device_for


def run_command(
    terminal: Terminal,
    *,
    source: Annotated[
        str | None,
        typer.Argument(metavar="SOURCE", help="timm/NAME, torchvision/NAME, a checkpoint or a bundle."),
    ] = None,
    bundle: Annotated[Path | None, flags.option("DIR", "A bundle to start from, in place of SOURCE.")] = None,
    data: DataFlags,
    config: flags.Config = None,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    labels: flags.Labels = None,
    training: TrainingFlags,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
    make: MakeFlags,
    running: RunFlags,
    tuning: TuneFlags,
    timing: TimingFlags,
    everything: flags.Everything = False,
    save: flags.Save = None,
) -> None:
    """Train or load, export, build, tune and benchmark.

    With no SOURCE it trains first, on --data or else on the built-in digits. --time-limit 0 skips tuning.

    Example: pipe run timm/resnet50.a1_in1k --data imagenet/
    """
    options, timing_options, changes = running.options(), timing.options(), preprocess.options()
    tune_options = tuning.options()
    _require_writable(save)
    inputs = Inputs(data.options(), make.options())
    if source and bundle:
        raise BadInput(f"Both {source} and --bundle {bundle} are named. Name one.")
    named, model_args = bundle or (Path(source) if source else None), flags.model_args(model_arg)
    if named and not training.resume:
        _refuse("only when pipe trains", **vars(training))
    if named is None or training.resume:
        _refuse("only to a model that is loaded", labels=labels)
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
            {"arch": arch, "model_arg": model_arg, "labels": labels} | vars(preprocess) | vars(destination)
        )
        _refuse("only to a new bundle", **given)
        opened = workspace.open_bundle(named)
    else:
        opened = load.load(
            str(source), load.LoadOptions(arch, labels, data.data, changes, destination.options(), model_args)
        )
    render.bundle(terminal, opened)
    done = run.run(Job(opened, inputs), options, timing_options, tune_options, everything=everything)
    terminal.fields["tuning"] = done.tuning and done.tuning.to_json()
    _conclude(terminal, opened, done.outcome, save, done.artifacts)


def train_command(
    terminal: Terminal,
    *,
    named: Annotated[
        Path | None,
        typer.Argument(
            metavar="FROM", help="With --resume: a bundle, or a checkpoint of the ImageNet example."
        ),
    ] = None,
    bundle: Annotated[Path | None, flags.option("DIR", "The same as FROM.")] = None,
    config: flags.Config = None,
    data: flags.Data = None,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    training: TrainingFlags,
    batch_size: Annotated[
        int | None, flags.option("N", "The total over all ranks. Default: up to 128.")
    ] = None,
    precision: Annotated[
        str | None, flags.option("PRECISION", "fp32, bf16 or fp16. Default: the fastest here.")
    ] = None,
    limit: flags.Limit = None,
    feed: flags.Feed = None,
    workers: flags.Workers = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
) -> None:
    """Train or fine-tune a model, and keep its best weights in a bundle.

    Example: pipe train --data cifar10 --arch cifar_resnet20 --epochs 15
    """
    options = training.options(
        BundleFlags(named, bundle).path(),
        batch_size=batch_size,
        precision=one("--precision", flags.names("--precision", precision)),
        data=data,
        arch=arch,
        model_args=flags.model_args(model_arg),
        limit=limit,
        feed=one("--feed", flags.names("--feed", feed)),
        workers=workers,
        device=one("--device", flags.names("--device", device)),
        threads=one("--threads", flags.counts("--threads", threads)),
        preprocess=preprocess.options(),
        destination=destination.options(),
    )
    if trained := train.train(options):
        render.bundle(terminal, trained)
        advice.next_steps(terminal, trained)


def load_command(
    terminal: Terminal,
    *,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="timm/NAME, torchvision/NAME or a checkpoint.")
    ],
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    labels: flags.Labels = None,
    data: flags.Data = None,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
) -> None:
    """Make a bundle from a published model or a checkpoint.

    Example: pipe load best.pth --arch resnet50 --labels classes.txt --size 224
    """
    changes, model_args = preprocess.options(), flags.model_args(model_arg)
    bundle = load.load(
        source, load.LoadOptions(arch, labels, data, changes, destination.options(), model_args)
    )
    render.bundle(terminal, bundle)
    advice.next_steps(terminal, bundle)


def export_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    precision: flags.Precision = None,
    input_type: flags.InputType = None,
    data: flags.Data = None,
    make: MakeFlags,
) -> None:
    """Write ONNX files, each checked against PyTorch, and int8 against the accuracy budget.

    Example: pipe export --precision fp16,int8 --calibration photos/train
    """
    options = RunFlags(precision=precision, input_type=input_type).options()
    job = Job(inputs=Inputs(DataOptions(data), make.options()), bundle=bundle.open())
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
    make: MakeFlags,
) -> None:
    """Build TensorRT engines.

    Example: pipe build --precision fp16 --batch-size 1,32
    """
    options = RunFlags(
        device=device, precision=precision, batch_size=batch_size, input_type=input_type
    ).options()
    job = Job(inputs=Inputs(DataOptions(data), make.options()), bundle=bundle.open())
    gpu = device_for("trt", one("--device", options.devices))
    built = build.build(job, options.precisions, options.batch_sizes, gpu, options.input_types)
    _conclude_files(terminal, job.bundle, built)


def tune_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    tuning: TuneFlags,
    data: DataFlags,
    running: RunFlags,
    make: MakeFlags,
) -> None:
    """Find and store the fastest setting here that keeps the accuracy.

    It searches engine, precision, batch size, threads, streams, input type and feed. Each of those flags
    takes a comma list, which limits the search.

    Example: pipe tune --objective throughput --max-latency 50
    """
    named, options = running.options(), tuning.options()
    job = Job(inputs=Inputs(data.options(), make.options()), bundle=bundle.open())
    render.tuning(terminal, job.bundle, tune.tune(export.Exporter(job), named, options))
    advice.next_steps(terminal, job.bundle)


def bench_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    data: DataFlags,
    running: RunFlags,
    timing: TimingFlags,
    selection: SelectionFlags,
    make: MakeFlags,
    save: flags.Save = None,
) -> None:
    """Measure accuracy, latency and throughput, a row each.

    --feed and the flags from --engine to --input-type take comma lists.

    Example: pipe bench --data photos --engine torch,ort --batch-size 1,32
    """
    options, timing_options = running.options(), timing.options()
    _require_writable(save)
    job = Job(inputs=Inputs(data.options(), make.options()), bundle=bundle.open())
    _conclude(terminal, job.bundle, bench.bench(job, options, timing_options, selection.options()), save)


def eval_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    data: DataFlags,
    running: RunFlags,
    selection: SelectionFlags,
    make: MakeFlags,
    save: flags.Save = None,
) -> None:
    """Measure accuracy and loss alone, in bench's rows.

    Example: pipe eval --data photos --engine ort --precision fp32,int8
    """
    options = running.options()
    _require_writable(save)
    job = Job(inputs=Inputs(data.options(), make.options()), bundle=bundle.open())
    _conclude(terminal, job.bundle, bench.evaluate(job, options, selection.options()), save)


def predict_command(
    terminal: Terminal,
    *,
    paths: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    bundle: flags.BundleOption = None,
    top: Annotated[int, flags.option("N", "How many labels to print. Default: 5.")] = 5,
    format: Annotated[
        str | None, flags.option("FORMAT", "text, jsonl or csv. Default: by --save's suffix.")
    ] = None,
    save: Annotated[Path | None, flags.option("FILE", "Write to this file, as the labels come.")] = None,
    running: RunFlags,
    feed: flags.Feed = None,
    workers: flags.Workers = None,
    data: flags.Data = None,
    make: MakeFlags,
) -> None:
    """Print each image's top labels, with probabilities.

    Unless told otherwise, it runs on ONNX Runtime in fp32, or for many images as `pipe tune` found best.

    Example: pipe predict cat.jpg holiday/ --top 3 --save labels.csv
    """
    options, data_options = running.options(), DataFlags(data, feed=feed, workers=workers).options()
    require_range("--top", top, 1)
    one("--feed", data_options.feeds)
    _require_writable(save)
    layout = predictions.layout_for(format, save, as_json=terminal.as_json)
    named, images = None if options == RunOptions() else _one_setting(options), predict.Listing(paths)
    exporter = export.Exporter(
        Job(inputs=Inputs(data_options, make.options()), bundle=predict.choose_bundle(bundle))
    )
    way = predict.choose_way(exporter, named, images)
    terminal.fields |= {
        "bundle": str(exporter.bundle.path),
        "engine": way.setting.engine,
        "precision": way.setting.precision,
        "device": str(way.setting.device),
        "tuned": way.tuned,
    }
    top = min(top, exporter.bundle.manifest.architecture.classes)
    predictions.show(terminal, predict.predict(exporter, images, way, top), images.count, top, layout, save)


def summary_command(
    terminal: Terminal,
    *,
    source: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A bundle, a checkpoint or an architecture.")
    ] = None,
    bundle: flags.BundleOption = None,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    classes: Annotated[int | None, flags.option("N", "The number of outputs.")] = None,
    size: flags.Size = None,
) -> None:
    """Print a model's layers, shapes, parameters and multiply-adds.

    Example: pipe summary resnet50 --size 160
    """
    if bundle:
        source = str(BundleFlags(Path(source) if source else None, bundle).open().path)
    options = summary.SummaryOptions(
        arch, flags.model_args(model_arg), classes, PreprocessFlags(size).options()
    )
    render.summary(terminal, summary.summary(source, options))


def doctor_command(terminal: Terminal) -> None:
    """Try each engine, device and feed, and say how to mend the rest.

    Example: pipe doctor
    """
    checks = doctor.doctor()
    render.checks(terminal, checks, environment.describe())
    if failed := [check for check in checks if check.status == "failed"]:
        raise PipeError(f"{failed[0].name} should work here, and does not. {failed[0].detail}")


BY_NAME: dict[str, Callable[..., None]] = {
    "run": run_command,
    "train": train_command,
    "load": load_command,
    "export": export_command,
    "build": build_command,
    "tune": tune_command,
    "bench": bench_command,
    "eval": eval_command,
    "predict": predict_command,
    "summary": summary_command,
    "doctor": doctor_command,
}


def _one_setting(options: RunOptions) -> Setting:
    engine = one("--engine", options.engines) or "ort"
    return Setting(
        engine,
        device_for(engine, one("--device", options.devices)),
        one("--precision", options.precisions) or "fp32",
        one("--batch-size", options.batch_sizes) or DEFAULT_BATCH_SIZE,
        one("--threads", options.threads),
        one("--streams", options.streams) or 1,
        one("--input-type", options.input_types) or FLOAT32,
    )


def _if_single(values: tuple[flags.T, ...]) -> flags.T | None:
    """On `run`, one value governs training too, and a list only the benchmark."""
    return values[0] if len(values) == 1 else None


def _refuse(when: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None and value is not False:
            raise BadInput(f"{flag_of(name)} applies {when}. Leave it out.")


def _require_writable(save: Path | None) -> None:
    folder = save and next(parent for parent in save.absolute().parents if parent.exists())
    if save and folder and (save.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK)):
        raise BadInput(f"Cannot write a file at {save}. Give --save a name such as result.json.")


def _conclude_files(terminal: Terminal, bundle: Bundle, artifacts: list[export.Artifact]) -> None:
    render.artifacts(terminal, bundle, artifacts)
    if error := export.budget_error(artifacts):
        raise error
    advice.next_steps(terminal, bundle)


def _conclude(
    terminal: Terminal,
    bundle: Bundle,
    outcome: bench.Outcome,
    save: Path | None,
    artifacts: list[export.Artifact] | None = None,
) -> None:
    try:
        if save:
            write_json(save, outcome.result.to_json())
    finally:  # in this order, so that neither a closed pipe nor a failed write loses the result
        if artifacts is not None:
            render.artifacts(terminal, bundle, artifacts)
        render.outcome(terminal, outcome)
    if outcome.error:
        raise outcome.error
    advice.next_steps(terminal, bundle)
