"""`pipe pretrain`."""

from pipeline.bundle.architecture import AUTOENCODER
from pipeline.training.settings import TrainSettings
from stages.cli.commands import train
from stages.cli.terminal import Terminal
from stages.common.declarations import OptionValues
from stages.train.options import PATCHVAE_OPTIONS

_FOR_CLASSIFIERS = ("label_smoothing", "balance", "pretrained", "freeze", "freeze_bn")
OPTIONS = (
    train.OPTIONS.without("arch", "model_arg")
    .hiding(*_FOR_CLASSIFIERS)
    .varying("epochs", shown_default=TrainSettings.epochs)
    .varying("patience", shown_default=TrainSettings.patience)
    | PATCHVAE_OPTIONS
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Pretrain a PatchVAE trunk on unlabelled images, for `pipe train --pretrained`.

    Example: pipe pretrain --data photos --parts 16 --epochs 30
    """
    values.reject(OPTIONS.only("label_smoothing"), "only where there are labels")
    train.train_and_print(
        terminal, values, arch=AUTOENCODER, model_args=values.only(PATCHVAE_OPTIONS).by_name
    )
