"""A training run's hyperparameters. Bundles store these field names. Each is a flag of `pipe train`."""

import math
from dataclasses import dataclass
from typing import Any

from pipeline.errors import BadInput, reject_flags, require_choice, require_range
from pipeline.images import augmentation

OPTIMIZERS = ("sgd", "adam", "adamw")
SCHEDULES = ("one-cycle", "cosine", "step")
PRECISIONS = ("fp32", "bf16", "fp16")
ALL = "all"
FINE_TUNING_EPOCHS = 20
WEIGHT_DECAY = {"sgd": 5e-4, "adam": 0.0, "adamw": 0.05}
"""The default for each optimizer."""
STEP_SETTINGS = ("step_every", "step_at", "step_factor")
STRENGTHS = {
    "mixup_alpha": augmentation.MIXUP,
    "cutmix_alpha": augmentation.CUTMIX,
    "randaugment_magnitude": augmentation.RANDAUGMENT,
}
"""The settings that belong to one kind of augmentation."""
HEAD_FIT_SETTINGS = {"freeze", "batch_size", "balance", "precision", "seed", "deterministic"}
"""The settings that do not imply epochs of gradient descent."""
_MAX_MAGNITUDE = 30
_MIN_ALPHA = 0.01  # below it, torch's draws from the beta distribution underflow
_HIGHEST_LR = 1e30  # any more overflows float32
_UPPER_BOUND = 10**6


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = 30
    """With 0, only the head is fitted, to the features of a frozen backbone."""
    patience: int = 0
    """Stop after this many epochs with no improvement. 0 never stops early."""
    batch_size: int = 128
    """Images in one forward pass, in total over all ranks."""
    accumulate: int = 1
    optimizer: str = "sgd"
    lr: float = 0.2
    """The peak learning rate of the schedule."""
    layer_decay: float = 1.0
    """Each block learns at this fraction of the next one's rate."""
    momentum: float = 0.9
    nesterov: bool = True
    weight_decay: float = WEIGHT_DECAY["sgd"]
    schedule: str = "one-cycle"
    warmup_epochs: float = 0.0
    step_every: int | None = None
    step_at: tuple[int, ...] = ()
    step_factor: float = 0.1
    label_smoothing: float = 0.1
    augment: tuple[str, ...] = ()
    mixup_alpha: float = 0.2
    cutmix_alpha: float = 1.0
    randaugment_magnitude: int = 9
    settle_epochs: int = 0
    """How many final epochs only flip and take resized crops, and so see images as inference will."""
    ema: bool = False
    """Whether a moving average of the weights is validated and kept."""
    ema_decay: float = 0.9998
    """The most that the average's decay grows to."""
    balance: bool = False
    freeze: int | str = 0
    freeze_bn: bool = False
    """Whether every batch norm keeps its pretrained running statistics."""
    precision: str = "fp32"
    seed: int = 0
    deterministic: bool = False

    def __post_init__(self) -> None:
        require_choice("--optimizer", self.optimizer, OPTIMIZERS)
        require_choice("--schedule", self.schedule, SCHEDULES)
        require_choice("training --precision", self.precision, PRECISIONS)
        require_range("--epochs", self.epochs, 0, _UPPER_BOUND)
        require_range("--patience", self.patience, 0)
        require_range("--settle-epochs", self.settle_epochs, 0)
        require_range("--batch-size", self.batch_size, 2, _UPPER_BOUND)
        require_range("--accumulate", self.accumulate, 1, _UPPER_BOUND)
        require_range("--seed", self.seed, 0, 2**63 - 1)
        require_range("--step-every", self.step_every, 1)
        require_range("--randaugment-magnitude", self.randaugment_magnitude, 0, _MAX_MAGNITUDE)
        for epoch in self.step_at:
            require_range("--step-at", epoch, 1)
        self._check_real_numbers()
        if self.step_every and self.step_at:
            raise BadInput("--step-every and --step-at both say when the learning rate drops. Give one.")
        if self.freeze != ALL and not (isinstance(self.freeze, int) and self.freeze >= 0):
            raise BadInput(f"--freeze takes a number of blocks, or all, not '{self.freeze}'.")
        self._check_augmentations()
        self._check_frozen_backbone()

    def _check_real_numbers(self) -> None:
        for flag, value, is_valid, expected in (
            ("--lr", self.lr, 0 < self.lr <= _HIGHEST_LR, "above zero, such as 0.1"),
            ("--momentum", self.momentum, 0 <= self.momentum < 1, "from 0 to under 1"),
            (
                "--weight-decay",
                self.weight_decay,
                0 <= self.weight_decay <= _UPPER_BOUND,
                "such as 0 or 5e-4",
            ),
            ("--warmup-epochs", self.warmup_epochs, 0 <= self.warmup_epochs < math.inf, "of 0 or more"),
            ("--step-factor", self.step_factor, 0 < self.step_factor <= 1, "above 0 and up to 1"),
            ("--label-smoothing", self.label_smoothing, 0 <= self.label_smoothing < 1, "from 0 to under 1"),
            ("--layer-decay", self.layer_decay, 0 < self.layer_decay <= 1, "above 0 and up to 1"),
            ("--ema-decay", self.ema_decay, 0 < self.ema_decay < 1, "between 0 and 1, such as 0.999"),
            ("--mixup-alpha", self.mixup_alpha, _MIN_ALPHA <= self.mixup_alpha <= 100, "from 0.01 to 100"),
            ("--cutmix-alpha", self.cutmix_alpha, _MIN_ALPHA <= self.cutmix_alpha <= 100, "from 0.01 to 100"),
        ):
            if not is_valid:
                raise BadInput(f"{flag} takes a number {expected}, not {value:g}.")

    def _check_augmentations(self) -> None:
        for kind in self.augment:
            require_choice("--augment", kind, augmentation.CHOICES)
        if augmentation.NONE in self.augment:
            raise BadInput("--augment none cannot be combined with other augmentations. Remove it or them.")
        if {augmentation.PAD_CROP, augmentation.RESIZED_CROP} <= set(self.augment):
            raise BadInput("--augment has two kinds of crop. Choose pad-crop or resized-crop.")

    def _check_frozen_backbone(self) -> None:
        if self.freeze == ALL and self.layer_decay != 1:
            raise BadInput("--layer-decay does nothing when only the head is trained. Leave it out.")
        if self.epochs:
            return
        reject_flags("only with --epochs 1 or more", ema=self.ema or None)
        if self.batch_augment:
            raise BadInput(f"--augment {self.batch_augment[0]} needs --epochs 1 or more. Leave one out.")

    @classmethod
    def pick_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the entries of a stored document that are settings, with lists as tuples."""
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}

    @property
    def images_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def batch_augment(self) -> tuple[str, ...]:
        """The augmentations that the training step applies, and not the feed."""
        return tuple(kind for kind in augmentation.BATCH_KINDS if kind in self.augment)

    @property
    def mixes(self) -> bool:
        return any(kind in self.augment for kind in augmentation.MIXING_KINDS)

    @property
    def unused(self) -> set[str]:
        """The names of the settings that have no effect on this run."""
        if not self.epochs:
            return self.__dataclass_fields__.keys() - HEAD_FIT_SETTINGS - {"epochs", "augment"}
        names = {name for name, kind in STRENGTHS.items() if kind not in self.augment}
        if self.schedule != "step":
            names.update(STEP_SETTINGS)
        if not self.ema:
            names.update(("ema", "ema_decay"))
        if self.layer_decay == 1:
            names.add("layer_decay")
        return names

    def is_settling(self, epoch: int) -> bool:
        return epoch > self.epochs - self.settle_epochs
