"""What `pipe train` chooses where it was not told. docs/training.md lists these."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pipeline import events
from pipeline.bundle.architecture import Architecture
from pipeline.data.dataset import Dataset
from pipeline.data.sources import DIGITS
from pipeline.errors import BadInput
from pipeline.images import augmentation
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import stored_size
from pipeline.system import environment
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.settings import ALL, TrainSettings
from stages.train.options import TrainOptions

PRETRAINED = "timm/resnet18.a1_in1k"
PRETRAINING = {"optimizer": "adam", "lr": 3e-3, "augment": (), "balance": False, "label_smoothing": 0.0}
_SMALL_SIDE = 64
_SMALLEST_FOR_PRETRAINED = 128
_MIN_STEPS_PER_EPOCH = 16
_UNBALANCED = 2
# Statistics from a few classes undo pretrained features, but only a batch's own keep a high rate stable.
_MOST_WITH_FROZEN_BN = {"sgd": 2e-3, "adam": 5e-4, "adamw": 5e-4}
# In a smaller batch threads gain little, and on a busy machine their waiting for each other costs tenfold.
_FEWEST_PIXELS_TO_SHARE = 8192
_FEWEST_PIXELS_FOR_BF16 = 65536


class Task(NamedTuple):
    """What the defaults depend on."""

    model: nn.Module
    architecture: Architecture
    size: tuple[int, int]
    images: Dataset
    mirror: bool
    fine_tunes: bool


def with_model(options: TrainOptions, images: Dataset) -> TrainOptions:
    if any(each is not None for each in (options.arch, options.pretrained, options.module)):
        return options
    if not isinstance(images.images, list):
        return replace(options, arch="cifar_resnet8" if images.source == DIGITS else "cifar_resnet20")
    events.note(f"With no model named, {PRETRAINED} is fine-tuned. --arch NAME trains from scratch instead.")
    side = int(np.clip(2 * max(usual_size(images)) // 32 * 32, _SMALLEST_FOR_PRETRAINED, 224))
    preprocess = replace(options.preprocess, size=options.preprocess.size or (side, side))
    return replace(options, pretrained=PRETRAINED, preprocess=preprocess)


def from_scratch(usual: Preprocess, architecture: Architecture, images: Dataset) -> Preprocess:
    """A CIFAR ResNet takes small pictures at their own size."""
    size = usual_size(images)
    return replace(usual, size=size) if _is_cifar_net(architecture) and max(size) <= _SMALL_SIDE else usual


def whole_frame(usual: Preprocess) -> Preprocess:
    """ImageNet's centre crop would cut off what one's own photos may be about."""
    return replace(usual, resize="squash", crop_fraction=1.0)


def settings(options: TrainOptions, task: Task, team: ProcessGroup, given: dict[str, Any]) -> TrainSettings:
    chosen = TrainSettings(**given)
    has_batch_norm = _has_batch_norm(task.model)
    optimizer = given.get("optimizer", "sgd" if has_batch_norm and not task.fine_tunes else "adamw")
    schedule = given.get("schedule", "step" if options.steps_given else "one-cycle")
    epochs = given.get("epochs", 20 if task.fine_tunes else 30)
    batch_size, accumulate = _batch_size(given, task, team.dist.world_size), chosen.accumulate
    lr = _rate_at_128(optimizer, task, given, has_batch_norm) * math.sqrt(batch_size * accumulate / 128)
    kinds = default_augmentation(task.images, mirror=task.mirror, crops=not task.fine_tunes)
    usual: dict[str, Any] = {
        "epochs": epochs,
        "patience": 5 if task.fine_tunes and "epochs" not in given else 0,
        "optimizer": optimizer,
        "lr": float(f"{lr:.2g}"),
        "weight_decay": {"sgd": 5e-4, "adam": 0.0, "adamw": 0.05}[optimizer],
        "schedule": schedule,
        "warmup_epochs": epochs / {"one-cycle": 5, "cosine": 20, "step": math.inf}[schedule],
        "step_every": math.ceil(epochs / 3) if schedule == "step" and not chosen.step_at else None,
        "label_smoothing": 0.0 if task.fine_tunes else 0.1,
        "augment": kinds,
        "settle_epochs": min(2, epochs // 7)
        if augmentation.PAD_CROP in kinds and "augment" not in given
        else 0,
        "balance": _is_unbalanced(task.images),
        "freeze_bn": task.fine_tunes
        and has_batch_norm
        and given.get("lr", 0) <= _MOST_WITH_FROZEN_BN[optimizer],
        "precision": precision(task.model, batch_size * math.prod(task.size), team.device),
    }
    return replace(TrainSettings(**usual | given), batch_size=batch_size)


def threads(
    architecture: Architecture, preprocess: Preprocess, batch_size: int, local_world_size: int
) -> int:
    is_tiny = (
        _is_cifar_net(architecture) and batch_size * math.prod(preprocess.size) < _FEWEST_PIXELS_TO_SHARE
    )
    return 1 if is_tiny else max(1, environment.default_threads() // local_world_size)


def _batch_size(given: dict[str, Any], task: Task, ranks: int) -> int:
    accumulate, images = given.get("accumulate", 1), len(task.images)
    usual = int(np.clip(images // _MIN_STEPS_PER_EPOCH, 8, 32 if task.fine_tunes else 128))
    asked: int = given.get("batch_size", max(usual // ranks, 2) * ranks)
    if asked % ranks or asked < 2 * ranks:
        raise BadInput(
            f"--batch-size is the total over {ranks} ranks, which take equal parts of two images or more. "
            f"Use one such as {max(asked // ranks, 2) * ranks}."
        )
    most = images // (accumulate * ranks) * ranks
    if most < 2 * ranks:
        raise BadInput(
            f"{images:,} images are too few for one step. Add more, or lower --accumulate or --nproc."
        )
    if most < asked and "batch_size" in given:
        events.warn(f"With {images:,} images to train on, a batch holds {most:,} and not {asked:,}.")
    return min(asked, most)


def _rate_at_128(optimizer: str, task: Task, given: dict[str, Any], has_batch_norm: bool) -> float:
    if task.fine_tunes:
        is_steady = given.get("freeze") == ALL or (has_batch_norm and given.get("freeze_bn") is False)
        return (1e-3 if optimizer == "sgd" else 1e-4) * (10 if is_steady else 1)
    if optimizer == "sgd":
        return 0.2 if _is_cifar_net(task.architecture) else 0.05 if has_batch_norm else 0.01
    return 0.01 if _is_cifar_net(task.architecture) else 2e-3 if has_batch_norm else 3e-4


def default_augmentation(images: Dataset, *, mirror: bool, crops: bool = True) -> tuple[str, ...]:
    crop = augmentation.PAD_CROP if is_small(images) else augmentation.RESIZED_CROP
    return (crop,) * crops + (augmentation.MIRROR,) * mirror


def is_small(images: Dataset) -> bool:
    return max(usual_size(images)) <= _SMALL_SIDE


def _is_unbalanced(images: Dataset) -> bool:
    assert images.targets is not None
    _, counts = np.unique(images.targets, return_counts=True)
    return bool(counts.max() > _UNBALANCED * counts.min())


def precision(model: nn.Module, pixels_in_batch: int, device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # On a CPU it is slower for depthwise convolutions, for attention and for tiny batches.
    groups = [module.groups for module in model.modules() if isinstance(module, nn.Conv2d)]
    gains = _has_batch_norm(model) and set(groups) == {1} and pixels_in_batch >= _FEWEST_PIXELS_FOR_BF16
    return "bf16" if gains and environment.has_bf16() else "fp32"


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def _is_cifar_net(architecture: Architecture) -> bool:
    return architecture.name.startswith("cifar_resnet")


def usual_size(images: Dataset) -> tuple[int, int]:
    if not isinstance(images.images, list):
        return images.images.shape[1], images.images.shape[2]
    width, height = np.median([stored_size(str(path)) for path in images.sample(9).images], axis=0)
    return int(height), int(width)
