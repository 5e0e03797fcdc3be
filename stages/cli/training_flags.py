"""The flags that `pipe train` and `pipe run` take for training, and how they become its options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pipeline.errors import flag_of
from pipeline.images import augmentation
from pipeline.training.settings import ALL, TrainSettings
from stages.cli import flags
from stages.cli.flags import option, switch
from stages.common.options import one
from stages.train import TrainOptions

_AUGMENT_NAMES = {
    "crop": augmentation.PAD_CROP,
    "random-resized-crop": augmentation.RESIZED_CROP,
    "flip": augmentation.MIRROR,
}

Pretrained = Annotated[
    str | None, option("MODEL", "Fine-tune timm/NAME, torchvision/NAME, a bundle or a checkpoint.")
]
Freeze = Annotated[str | None, option("N|all", "Freeze the first N blocks, or all but the head.")]
Optimizer = Annotated[str | None, option("NAME", "sgd, adam or adamw.")]
Accumulate = Annotated[int | None, option("N", "Sum the gradients of N batches in each step.")]
Augment = Annotated[str | None, option("KINDS", "Any of pad-crop, resized-crop, mirror and cutout; or none.")]
Compile = Annotated[bool | None, switch("--compile/--no-compile", "Train through torch.compile.")]
Nproc = Annotated[int | None, option("N", "Train in N processes, each with a GPU if there are any.")]


@dataclass
class TrainingFlags:
    pretrained: Pretrained = None
    freeze: Freeze = None
    freeze_bn: Annotated[
        bool | None,
        switch("--freeze-bn/--no-freeze-bn", "Keep batch-norm statistics. Default: to fine-tune."),
    ] = None
    epochs: Annotated[int | None, option("N", "Passes over the images. Default: 30, or 20 to fine-tune.")] = (
        None
    )
    patience: Annotated[int | None, option("N", "Stop after N epochs with no gain. 0 never stops.")] = None
    optimizer: Optimizer = None
    lr: Annotated[float | None, option("X", "The peak learning rate.")] = None
    momentum: Annotated[float | None, option("X", "SGD's momentum, or Adam's first beta. Default: 0.9.")] = (
        None
    )
    nesterov: Annotated[bool | None, switch("--nesterov/--no-nesterov", "For SGD. Default: on.")] = None
    weight_decay: Annotated[float | None, option("X", "Default: 5e-4 for sgd, 0.05 for adamw.")] = None
    schedule: Annotated[str | None, option("NAME", "one-cycle, cosine or step.")] = None
    warmup_epochs: Annotated[float | None, option("X", "How long the rate takes to rise to its peak.")] = None
    step_every: Annotated[int | None, option("N", "Lower the rate after every N epochs.")] = None
    step_at: Annotated[str | None, option("N,N", "Lower the rate after these epochs.")] = None
    step_factor: Annotated[float | None, option("X", "What each step multiplies by. Default: 0.1.")] = None
    label_smoothing: Annotated[float | None, option("X", "Default: 0.1, or 0 to fine-tune.")] = None
    accumulate: Accumulate = None
    augment: Augment = None
    settle_epochs: Annotated[
        int | None, option("N", "End with N epochs that have no pad-crop or cutout.")
    ] = None
    balance: Annotated[
        bool | None, switch("--balance/--no-balance", "Draw every class equally often. Default: if uneven.")
    ] = None
    seed: Annotated[int | None, option("N", "Seeds the weights, the order and the augmentation.")] = None
    deterministic: Annotated[bool, switch("--deterministic", "Use only kernels that repeat exactly.")] = False
    compile: Compile = None
    nproc: Nproc = None
    log_every: Annotated[int | None, option("N", "In a pipe, a line every N steps. Default: 30 s.")] = None
    resume: Annotated[bool, switch("--resume", "Continue a run from its last checkpoint.")] = False

    def options(
        self, resume_from: Path | None, batch_size: int | None, precision: str | None, **others: Any
    ) -> TrainOptions:
        read = {
            "batch_size": batch_size,
            "precision": precision,
            "optimizer": self.optimizer and self.optimizer.lower(),
            "schedule": self.schedule and _spelt(self.schedule).replace("onecycle", "one-cycle"),
            "freeze": None if self.freeze is None else _blocks(self.freeze),
            "step_at": tuple(sorted(flags.counts("--step-at", self.step_at))) or None,
            "augment": None if self.augment is None else augmentations(self.augment),
            "deterministic": self.deterministic or None,
        }
        return TrainOptions(
            pretrained=self.pretrained,
            chosen={
                name: value
                for name, value in TrainSettings.among(vars(self) | read).items()
                if value is not None
            },
            nproc=self.nproc,
            compile=self.compile,
            log_every=self.log_every,
            resume=self.resume,
            resume_from=resume_from,
            **others,
        )


@dataclass
class FeedingFlags:
    """The data and the machine."""

    data: flags.DatasetSplits = None
    batch_size: Annotated[int | None, option("N", "The total over all ranks. Default: up to 128.")] = None
    precision: Annotated[
        str | None, option("PRECISION", "fp32, bf16 or fp16. Default: the fastest here.")
    ] = None
    limit: flags.Limit = None
    feed: flags.Feed = None
    workers: flags.Workers = None
    skip_bad: flags.SkipBad = False
    device: flags.Device = None
    threads: flags.Threads = None

    def fields(self) -> dict[str, Any]:
        """As `TrainingFlags.options` takes them."""
        words = {
            name: one(flag_of(name), flags.names(flag_of(name), getattr(self, name)))
            for name in ("precision", "feed", "device")
        }
        return vars(self) | words | {"threads": one("--threads", flags.counts("--threads", self.threads))}


@dataclass
class StepFlags:
    """Those of the training flags that bear on what a step costs."""

    pretrained: Pretrained = None
    freeze: Freeze = None
    optimizer: Optimizer = None
    accumulate: Accumulate = None
    augment: Augment = None
    compile: Compile = None


@dataclass
class PatchVaeFlags:
    encoder: Annotated[str | None, option("KIND", "The trunk: resnet or pyramid. Default: resnet.")] = None
    width: Annotated[int | None, option("N", "The trunk's base width. Default: 64.")] = None
    decoder: Annotated[str | None, option("KIND", "pyramid or resnet. Default: pyramid.")] = None
    decoder_width: Annotated[int | None, option("N", "The decoder's base width. Default: 64.")] = None
    parts: Annotated[int | None, option("N", "How many parts there are. Default: 16.")] = None
    hidden_size: Annotated[int | None, option("N", "The length of a part's appearance. Default: 6.")] = None
    scale: Annotated[int | None, option("N", "Pixels along the side of one place. Default: 8.")] = None
    kl_weight: Annotated[float | None, option("X", "What both divergences count for. Default: 0.005.")] = None
    categorical: Annotated[bool, switch("--categorical", "Give each place exactly one part.")] = False
    independent: Annotated[bool, switch("--independent", "Give each part a decoder of its own.")] = False
    hard: Annotated[bool, switch("--hard", "Round each sample of where parts occur to 0 or 1.")] = False

    def model_args(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


def _spelt(name: str) -> str:
    return name.lower().replace("_", "-")


def _blocks(text: str) -> int | str:
    return int(text) if text.isdecimal() else ALL if text.lower() == ALL else text


def augmentations(text: str) -> tuple[str, ...]:
    return augmentation.in_order(
        _AUGMENT_NAMES.get(name, name) for name in flags.names("--augment", _spelt(text))
    )
