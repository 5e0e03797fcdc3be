"""Checkpoints of the ImageNet example in pytorch/examples, with the settings that its script fixes."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pipeline import events
from pipeline.errors import BadInput, summarize
from pipeline.images.augmentation import MIRROR, RESIZED_CROP
from pipeline.images.preprocessing import IMAGENET
from pipeline.models import heads
from pipeline.models.checkpoints import checkpoint
from pipeline.models.zoo import registry
from pipeline.models.zoo.pretrained import Pretrained
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.history import TrainState

_FIXED = {
    "optimizer": "sgd",
    "schedule": "step",
    "warmup_epochs": 0.0,
    "label_smoothing": 0.0,
    "augment": (RESIZED_CROP, MIRROR),
    "balance": False,
    "epochs": 90,
    "batch_size": 256,
}


class Continued(NamedTuple):
    origin: Pretrained
    settings: dict[str, Any]
    checkpoint: Checkpoint


def read(path: Path, arch: str | None, args: dict[str, Any], classes: int) -> Continued:
    content = checkpoint.read(path)
    if not (isinstance(content, dict) and {"epoch", "state_dict", "optimizer"} <= content.keys()):
        raise BadInput(
            f"{path} is not from the PyTorch ImageNet example, which saves an epoch, a state_dict and an "
            f"optimizer. To start from its weights, use --pretrained {path}."
        )
    origin = checkpoint.model_in(path, content, arch, args)
    try:
        epochs_done = int(content["epoch"])
        (group,) = content["optimizer"]["param_groups"]
        settings = _FIXED | _optimiser_settings(group, content.get("scheduler") or {}, epochs_done)
        names = [name for name, _ in origin.model.named_parameters()]
        moments = {
            name: dict(content["optimizer"]["state"].get(number, {}))
            for name, number in zip(names, group["params"], strict=True)
        }
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(
            f"{path} does not hold the example's SGD state ({summarize(error)}). To start from its weights, "
            f"use --pretrained {path}."
        ) from error

    outputs, state = origin.architecture.classes, origin.model.state_dict()
    if classes > outputs:
        raise BadInput(f"{path} has {outputs:,} outputs, and the data {classes:,} classes. Check --data.")
    architecture = replace(origin.architecture, classes=classes)
    model = registry.build(architecture)
    if classes < outputs:  # the script makes 1,000 outputs whatever the data
        events.note(f"Keeping the first {classes:,} of {outputs:,} outputs, one for each class of the data.")
        for key in heads.head_of(model, architecture):
            state[key] = state[key][:classes]
            moments[key] = {k: v[:classes] for k, v in moments.get(key, {}).items() if torch.is_tensor(v)}
    resumed = Checkpoint(state, moments, TrainState(epochs_done))
    return Continued(Pretrained(model, architecture, IMAGENET, None), settings, resumed)


def _optimiser_settings(group: dict[str, Any], scheduler: dict[str, Any], epochs_done: int) -> dict[str, Any]:
    factor = scheduler.get("gamma", 0.1)
    if scheduler and "step_size" not in scheduler:
        raise ValueError("its schedule is not StepLR")
    every = scheduler.get("step_size", 30)
    # Before it had a scheduler, the script set the rate at the start of each epoch.
    first_rate = group.get("initial_lr", group["lr"] / factor ** (max(epochs_done - 1, 0) // every))
    return {
        "lr": float(first_rate),
        "step_every": every,
        "step_factor": factor,
        **{name: group[name] for name in ("momentum", "nesterov", "weight_decay")},
    }
