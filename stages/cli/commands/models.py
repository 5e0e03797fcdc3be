"""The commands that make a bundle or describe a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.bundle.architecture import AUTOENCODER
from pipeline.errors import reject_flags
from stages import load, summary, train
from stages.cli import advice, flags, render
from stages.cli.flags import (
    BundleFlags,
    DestinationFlags,
    PreprocessFlags,
    SourceFlags,
)
from stages.cli.terminal import Terminal
from stages.cli.training_flags import FeedingFlags, PatchVaeFlags, TrainingFlags

_Resumed = Annotated[
    Path | None,
    typer.Argument(metavar="FROM", help="With --resume: a bundle, or a checkpoint of the ImageNet example."),
]
_ResumedFlag = Annotated[Path | None, flags.option("DIR", "The same as FROM.")]


def train_command(
    terminal: Terminal,
    *,
    named: _Resumed = None,
    bundle: _ResumedFlag = None,
    config: flags.Config = None,
    feeding: FeedingFlags,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    training: TrainingFlags,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
) -> None:
    """Train or fine-tune a model, and keep its best weights in a bundle.

    Example: pipe train --data cifar10 --arch cifar_resnet20 --epochs 15
    """
    model = {"arch": arch, "model_args": flags.model_args(model_arg)}
    _train(terminal, BundleFlags(named, bundle), training, feeding, preprocess, destination, model)


def pretrain_command(
    terminal: Terminal,
    *,
    named: _Resumed = None,
    bundle: _ResumedFlag = None,
    config: flags.Config = None,
    feeding: FeedingFlags,
    design: PatchVaeFlags,
    training: TrainingFlags,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
) -> None:
    """Learn a PatchVAE trunk from images with no labels, for `pipe train --pretrained`.

    Example: pipe pretrain --data photos --parts 16 --epochs 30
    """
    reject_flags("only where there are labels", label_smoothing=training.label_smoothing)
    model = {"arch": AUTOENCODER, "model_args": design.model_args()}
    _train(terminal, BundleFlags(named, bundle), training, feeding, preprocess, destination, model)


def _train(
    terminal: Terminal,
    resumed: BundleFlags,
    training: TrainingFlags,
    feeding: FeedingFlags,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
    model: dict[str, Any],
) -> None:
    options = training.options(
        resumed.path(),
        **feeding.fields(),
        **model,
        preprocess=preprocess.options(),
        destination=destination.options(),
    )
    if trained := train.train(options):
        render.bundle(terminal, trained)
        advice.next_steps(terminal, trained)


def load_command(
    terminal: Terminal,
    *,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=flags.SOURCES)],
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    file: SourceFlags,
    labels: flags.Labels = None,
    data: flags.DatasetSplits = None,
    preprocess: PreprocessFlags,
    destination: DestinationFlags,
) -> None:
    """Make a bundle from a published model, a checkpoint, your own class or an ONNX file.

    Example: pipe load best.pth --arch resnet50 --labels classes.txt --size 224
    """
    changes, model_args = preprocess.options(), flags.model_args(model_arg)
    bundle = load.load(
        source, load.LoadOptions(arch, labels, data, changes, destination.options(), model_args, **vars(file))
    )
    render.bundle(terminal, bundle)
    advice.next_steps(terminal, bundle)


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
        source = str(BundleFlags(Path(source) if source else None, bundle).open(terminal).path)
    options = summary.SummaryOptions(
        arch, flags.model_args(model_arg), classes, PreprocessFlags(size).options()
    )
    render.summary(terminal, summary.summary(source, options))
