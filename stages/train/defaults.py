"""The defaults of `pipe train`, which depend on the model and the data. docs/training.md lists them."""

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
from pipeline.images.deep_sample import DeepSample
from pipeline.images.preprocessing import Preprocess, format_range
from pipeline.images.reading import stored_size
from pipeline.models import heads
from pipeline.system import environment
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.settings import ALL, FINE_TUNING_EPOCHS, HEAD_FIT_SETTINGS, WEIGHT_DECAY, TrainSettings
from stages.train.options import TrainOptions

DEFAULT_PRETRAINED = "timm/resnet18.a1_in1k"
_MAX_SMALL_SIDE = 64
_MIN_SIDE_FOR_PRETRAINED = 128
_MAX_SIDE_FOR_PRETRAINED = 224
_MIN_STEPS_PER_EPOCH = 16
_MAX_CLASS_RATIO = 2  # between the largest class and the smallest, before sampling is balanced
# Fine-tuning freezes the batch-norm statistics, because those of a few classes harm pretrained features.
# Above these learning rates it does not, because training with frozen statistics would diverge.
_MAX_LR_WITH_FROZEN_BN = {"sgd": 2e-3, "adam": 5e-4, "adamw": 5e-4}
# In a smaller batch threads gain little, and on a busy machine they can be ten times slower than one.
_MIN_PIXELS_FOR_THREADS = 8192
_MIN_PIXELS_FOR_BF16 = 65536
_MIN_IMAGES_FOR_LONGER_RUN = 10_000
_LONGER_RUN_EPOCHS = 40


class RunFacts(NamedTuple):
    """The facts about a run on which its defaults depend."""

    model: nn.Module
    architecture: Architecture
    size: tuple[int, int]
    images: Dataset
    mirror: bool
    """Whether the images may be flipped. Digits may not."""
    fine_tunes: bool
    is_pretrained: bool = False
    """Whether the weights are not random, as they also are not in a resumed run or a pretrained trunk."""
    prefers_frozen: bool = False
    """Whether only the head is trained unless the user asks for more."""


def with_default_model(options: TrainOptions, images: Dataset) -> TrainOptions:
    """Return the options with a model that suits the images, if they name none."""
    if options.arch is not None or options.pretrained is not None or options.module is not None:
        return options
    if images.paths is None:  # the sets that are held as arrays have tiny images
        return replace(options, arch="cifar_resnet8" if images.source == DIGITS else "cifar_resnet20")
    events.note(
        f"With no model named, {DEFAULT_PRETRAINED} is fine-tuned. --pretrained auto looks for a more "
        "accurate one, and --arch NAME trains from scratch."
    )
    doubled_side = 2 * max(typical_size(images)) // 32 * 32  # rounded down to a multiple of ResNet's stride
    side = int(np.clip(doubled_side, _MIN_SIDE_FOR_PRETRAINED, _MAX_SIDE_FOR_PRETRAINED))
    preprocess = replace(options.preprocess, size=options.preprocess.size or (side, side))
    return replace(options, pretrained=DEFAULT_PRETRAINED, preprocess=preprocess)


def preprocess_from_scratch(
    preprocess: Preprocess, architecture: Architecture, images: Dataset
) -> Preprocess:
    """Return the architecture's preprocessing, except that a CIFAR ResNet keeps the size of small images."""
    size = typical_size(images)
    if _is_cifar_resnet(architecture) and max(size) <= _MAX_SMALL_SIDE:
        return replace(preprocess, size=size)
    return preprocess


def with_value_range(preprocess: Preprocess, deep_images: DeepSample) -> Preprocess:
    """Return the preprocessing with the range of the training set's deep images, if it has any."""
    value_range = deep_images.value_range
    if value_range:
        events.note(
            f"Chose --value-range {format_range(value_range)} from {len(deep_images.images)} 16-bit or float "
            "training image(s). Those values become black and white. It does not apply to 8-bit files."
        )
    return replace(preprocess, value_range=value_range)


def without_center_crop(preprocess: Preprocess) -> Preprocess:
    """Keep the whole frame, because in the user's photos the subject may be near an edge."""
    return replace(preprocess, resize="squash", crop_fraction=1.0)


def settings(
    options: TrainOptions, facts: RunFacts, group: ProcessGroup, overrides: dict[str, Any]
) -> TrainSettings:
    """Return `overrides` completed with defaults. A default may depend on the other settings."""
    TrainSettings(**overrides)  # checks the values before they are used below
    overrides = _freezing_defaults(overrides, facts) | overrides
    epochs = overrides.get("epochs", _epochs(facts))
    batch_size = _batch_size(overrides, facts, group.dist.world_size)
    default_settings = {
        "epochs": epochs,
        "patience": 5 if facts.fine_tunes and "epochs" not in overrides else 0,
        "label_smoothing": 0.0 if facts.fine_tunes or facts.images.is_multi_label else 0.1,
        "ema": "ema_decay" in overrides,
        "balance": _is_unbalanced(facts.images),
        "precision": precision(facts.model, batch_size * math.prod(facts.size), group.device),
        **_optimizer_defaults(overrides, facts, batch_size),
        **_schedule_defaults(overrides, options, epochs),
        **_augment_defaults(overrides, facts, epochs),
    }
    if epochs == 0:
        is_onnx = facts.architecture.is_onnx  # ONNX Runtime runs it as it is
        default_settings["precision"] = (
            "fp32" if is_onnx else precision_for_features(facts.model, group.device)
        )
    return replace(TrainSettings(**default_settings | overrides), batch_size=batch_size)


def _epochs(facts: RunFacts) -> int:
    if facts.fine_tunes:
        return FINE_TUNING_EPOCHS
    is_cifar_sized = _is_cifar_resnet(facts.architecture) and len(facts.images) >= _MIN_IMAGES_FOR_LONGER_RUN
    return _LONGER_RUN_EPOCHS if is_cifar_sized else TrainSettings.epochs


def _freezing_defaults(overrides: dict[str, Any], facts: RunFacts) -> dict[str, Any]:
    """Decide whether the backbone is frozen, and whether the head is then fitted with no epochs."""
    is_onnx = facts.architecture.is_onnx
    if is_onnx and overrides.get("freeze", ALL) != ALL:
        raise BadInput("Of an ONNX model only a new head can be trained. Leave out --freeze.")
    if overrides.get("epochs") == 0:
        if overrides.get("freeze", ALL) != ALL or not facts.is_pretrained:
            raise BadInput("--epochs 0 fits only a head, to a frozen --pretrained backbone. Give 1 or more.")
        if not _has_linear_head(facts):
            raise BadInput(
                f"The head of {facts.architecture.name} is more than a linear layer, so it needs epochs. "
                "Leave out --epochs 0."
            )
        return {"freeze": ALL}
    asks_for_epochs = not overrides.keys() <= HEAD_FIT_SETTINGS
    freezes_by_default = is_onnx or (facts.prefers_frozen and not asks_for_epochs)
    freeze = overrides.get("freeze", ALL if freezes_by_default else 0)
    if freeze == ALL and facts.fine_tunes and not asks_for_epochs and _has_linear_head(facts):
        return {"freeze": ALL, "epochs": 0}
    return {"freeze": freeze}


def _has_linear_head(facts: RunFacts) -> bool:
    return heads.is_linear(facts.model, facts.architecture, facts.size)


def precision_for_features(model: nn.Module, device: torch.device) -> str:
    """Return the precision for a frozen backbone. With no backward pass, bf16 is faster for attention too."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    has_grouped_conv = any(module.groups > 1 for module in model.modules() if isinstance(module, nn.Conv2d))
    return "bf16" if environment.has_bf16() and not has_grouped_conv else "fp32"


def threads(facts: RunFacts, batch_size: int, local_world_size: int) -> int:
    """Return the number of torch threads for each rank."""
    pixels_in_batch = batch_size * math.prod(facts.size)
    if _is_cifar_resnet(facts.architecture) and pixels_in_batch < _MIN_PIXELS_FOR_THREADS:
        return 1
    return max(1, environment.default_threads() // local_world_size)


def precision(model: nn.Module, pixels_in_batch: int, device: torch.device) -> str:
    """Return the precision in which this model is expected to train fastest on this device."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # On a CPU, bf16 is slower for depthwise convolutions, for attention and for tiny batches.
    conv_groups = {module.groups for module in model.modules() if isinstance(module, nn.Conv2d)}
    is_faster = _has_batch_norm(model) and conv_groups == {1} and pixels_in_batch >= _MIN_PIXELS_FOR_BF16
    return "bf16" if is_faster and environment.has_bf16() else "fp32"


def default_augmentation(images: Dataset, *, mirror: bool, crop: bool = True) -> tuple[str, ...]:
    kinds = []
    if crop:
        kinds.append(augmentation.PAD_CROP if is_small(images) else augmentation.RESIZED_CROP)
    if mirror:
        kinds.append(augmentation.MIRROR)
    return tuple(kinds)


def is_small(images: Dataset) -> bool:
    return max(typical_size(images)) <= _MAX_SMALL_SIDE


def typical_size(images: Dataset) -> tuple[int, int]:
    """Return the median height and width of a few of the images."""
    if not isinstance(images.images, list):
        return images.images.shape[1], images.images.shape[2]
    width, height = np.median([stored_size(str(path)) for path in images.sample(9).images], axis=0)
    return int(height), int(width)


def _batch_size(overrides: dict[str, Any], facts: RunFacts, world_size: int) -> int:
    """Return the total over all ranks, lowered if necessary so that an epoch has at least one step."""

    def divisible(batch_size: int) -> int:
        """Return the nearby batch size that gives each rank an equal part, of at least two images."""
        return max(batch_size // world_size, 2) * world_size

    images = len(facts.images)
    default = int(np.clip(images // _MIN_STEPS_PER_EPOCH, 8, 32 if facts.fine_tunes else 128))
    requested: int = overrides.get("batch_size", divisible(default))
    if requested != divisible(requested):
        raise BadInput(
            f"--batch-size is the total over {world_size} ranks, so it must be a multiple of {world_size}, "
            f"with two images or more for each. Use one such as {divisible(requested)}."
        )
    accumulate: int = overrides.get("accumulate", 1)
    # The largest batch that the ranks can share equally, and that leaves an epoch one whole step.
    largest = images // (accumulate * world_size) * world_size
    if largest < 2 * world_size:
        raise BadInput(
            f"{images:,} images are too few for one step. Add more, or lower --accumulate or --nproc."
        )
    if largest < requested and "batch_size" in overrides:
        events.warn(f"With {images:,} training images, the batch size is {largest:,} and not {requested:,}.")
    return min(requested, largest)


def _optimizer_defaults(overrides: dict[str, Any], facts: RunFacts, batch_size: int) -> dict[str, Any]:
    has_batch_norm = _has_batch_norm(facts.model)
    optimizer = overrides.get("optimizer", "sgd" if has_batch_norm and not facts.fine_tunes else "adamw")
    images_per_step = batch_size * overrides.get("accumulate", 1)
    lr = _lr_at_128_images(optimizer, overrides, facts) * math.sqrt(images_per_step / 128)
    is_lr_low = "lr" not in overrides or overrides["lr"] <= _MAX_LR_WITH_FROZEN_BN[optimizer]
    return {
        "optimizer": optimizer,
        "lr": float(f"{lr:.2g}"),  # two significant digits
        "weight_decay": WEIGHT_DECAY[optimizer],
        "freeze_bn": facts.fine_tunes and has_batch_norm and is_lr_low,
    }


def _lr_at_128_images(optimizer: str, overrides: dict[str, Any], facts: RunFacts) -> float:
    """Return the default learning rate for 128 images in a step. The caller scales it to the batch size."""
    is_sgd = optimizer == "sgd"
    has_batch_norm = _has_batch_norm(facts.model)
    if facts.fine_tunes:
        lr = 1e-3 if is_sgd else 1e-4
        trains_only_head = overrides.get("freeze") == ALL
        updates_batch_norm = has_batch_norm and overrides.get("freeze_bn") is False
        return lr * 10 if trains_only_head or updates_batch_norm else lr
    if _is_cifar_resnet(facts.architecture):
        return 0.2 if is_sgd else 0.01
    if has_batch_norm:
        return 0.05 if is_sgd else 2e-3
    return 0.01 if is_sgd else 3e-4


def _schedule_defaults(overrides: dict[str, Any], options: TrainOptions, epochs: int) -> dict[str, Any]:
    schedule = overrides.get("schedule", "step" if options.steps_given else "one-cycle")
    warmup_epochs = {"one-cycle": epochs / 5, "cosine": epochs / 20, "step": 0.0}[schedule]
    needs_interval = schedule == "step" and not overrides.get("step_at")
    return {
        "schedule": schedule,
        "warmup_epochs": warmup_epochs,
        "step_every": math.ceil(epochs / 3) if needs_interval else None,
    }


def _augment_defaults(overrides: dict[str, Any], facts: RunFacts, epochs: int) -> dict[str, Any]:
    augment = default_augmentation(
        facts.images, mirror=facts.mirror, crop=epochs > 0 and not facts.fine_tunes
    )
    uses_default_pad_crop = augmentation.PAD_CROP in augment and "augment" not in overrides
    return {"augment": augment, "settle_epochs": min(2, epochs // 7) if uses_default_pad_crop else 0}


def _is_unbalanced(images: Dataset) -> bool:
    counts = images.classes_with_images().values()
    return max(counts, default=0) > _MAX_CLASS_RATIO * min(counts, default=0)


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def _is_cifar_resnet(architecture: Architecture) -> bool:
    return architecture.name.startswith("cifar_resnet")
