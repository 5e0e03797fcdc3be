"""`pipe train`."""

from typing import Any

from stages import train
from stages.cli import advice
from stages.cli.bundle_output import print_bundle
from stages.cli.common_options import BUNDLE, BUNDLE_ARGUMENT, CONFIG, bundle_path
from stages.cli.terminal import Terminal
from stages.common.declarations import OptionSet, OptionValues, options_of

OPTIONS = options_of(train.TrainOptions) | OptionSet(
    BUNDLE_ARGUMENT.variant(
        metavar="FROM", help="With --resume: a bundle, or a checkpoint of PyTorch's ImageNet example."
    ),
    BUNDLE.variant(help="The same as FROM.", shown_default=None),
    CONFIG,
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Train or fine-tune a model, and keep its best weights in a bundle.

    Example: pipe train --data cifar10 --arch cifar_resnet20 --epochs 15
    """
    train_and_print(terminal, values)


def train_and_print(terminal: Terminal, values: OptionValues, **other_fields: Any) -> None:
    options = values.build(train.TrainOptions, resume_from=bundle_path(values), **other_fields)
    bundle = train.train(options)
    if bundle:  # under torchrun, only rank 0 has it
        print_bundle(terminal, bundle)
        advice.next_steps(terminal, bundle)
