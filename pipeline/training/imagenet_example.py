"""Checkpoints of the ImageNet example in pytorch/examples, with the settings that its script hard-codes."""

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

_SCRIPT_SETTINGS = {
    "optimizer": "sgd",
    "schedule": "step",
    "warmup_epochs": 0.0,
    "label_smoothing": 0.0,
    "augment": (RESIZED_CROP, MIRROR),
    "balance": False,
    "epochs": 90,
    "batch_size": 256,
}


class ExampleRun(NamedTuple):
    pretrained: Pretrained
    settings: dict[str, Any]
    checkpoint: Checkpoint


def read(path: Path, arch: str | None, args: dict[str, Any], classes: int) -> ExampleRun:
    """Convert the example's checkpoint to a run that pipe can resume on data with this many classes."""
    content = checkpoint.read(path)
    if not (isinstance(content, dict) and {"epoch", "state_dict", "optimizer"} <= content.keys()):
        raise BadInput(
            f"{path} is not from the PyTorch ImageNet example, which saves an epoch, a state_dict and an "
            f"optimizer. To start from its weights, use --pretrained {path}."
        )
    saved = checkpoint.model_in(path, content, arch, args)
    try:
        epochs_done = int(content["epoch"])
        (param_group,) = content["optimizer"]["param_groups"]
        settings = _SCRIPT_SETTINGS | _optimizer_settings(
            param_group, content.get("scheduler") or {}, epochs_done
        )
        names = [name for name, _ in saved.model.named_parameters()]
        optimizer_state = {
            name: dict(content["optimizer"]["state"].get(number, {}))
            for name, number in zip(names, param_group["params"], strict=True)
        }
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(
            f"{path} does not hold the example's SGD state ({summarize(error)}). To start from its weights, "
            f"use --pretrained {path}."
        ) from error

    outputs = saved.architecture.classes
    weights = saved.model.state_dict()
    if classes > outputs:
        raise BadInput(f"{path} has {outputs:,} outputs, but the data has {classes:,} classes. Check --data.")
    architecture = replace(saved.architecture, classes=classes)
    model = registry.build(architecture)
    if classes < outputs:  # the script makes 1,000 outputs whatever the data
        events.note(f"Keeping the first {classes:,} of {outputs:,} outputs, one for each class of the data.")
        for key in heads.head_of(model, architecture):
            weights[key] = weights[key][:classes]
            buffers = optimizer_state.get(key, {})
            optimizer_state[key] = {
                name: buffer[:classes] for name, buffer in buffers.items() if torch.is_tensor(buffer)
            }
    resumed = Checkpoint(weights, optimizer_state, TrainState(epochs_done))
    return ExampleRun(Pretrained(model, architecture, IMAGENET, None), settings, resumed)


def _optimizer_settings(
    param_group: dict[str, Any], scheduler: dict[str, Any], epochs_done: int
) -> dict[str, Any]:
    if scheduler and "step_size" not in scheduler:
        raise ValueError("its schedule is not StepLR")
    gamma = scheduler.get("gamma", 0.1)
    step_size = scheduler.get("step_size", 30)
    # Older versions of the script have no scheduler, and set the learning rate at the start of each epoch.
    decays = max(epochs_done - 1, 0) // step_size
    initial_lr = param_group.get("initial_lr", param_group["lr"] / gamma**decays)
    return {
        "lr": float(initial_lr),
        "step_every": step_size,
        "step_factor": gamma,
        "momentum": param_group["momentum"],
        "nesterov": param_group["nesterov"],
        "weight_decay": param_group["weight_decay"],
    }
