"""Other people's checkpoints. Opening one runs no code from it, and every key must find its place."""

import argparse
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pipeline import events
from pipeline.errors import BadInput
from pipeline.models import catalogue, transfer
from pipeline.models.architecture import Architecture
from pipeline.models.pretrained import Pretrained
from pipeline.models.transfer import State

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
# What DataParallel and torch.compile add, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_COUNTER = "num_batches_tracked"  # absent before PyTorch 0.4.1, and of no use to inference


def load_checkpoint(path: Path, arch: str | None, args: dict[str, Any] | None = None) -> Pretrained:
    return model_in(path, read(path), arch, args or {})


def read(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise BadInput(
            f"{path} is damaged, is not a checkpoint, or holds code as well as tensors. "
            "Save the weights with torch.save(model.state_dict(), FILE)."
        ) from error


def model_in(path: Path, content: Any, arch: str | None, args: dict[str, Any]) -> Pretrained:
    """With no `arch`, it is the one that the file names, or else the one that its keys and shapes fit."""
    state = _state_in(path, content)
    if arch is None:
        arch, implied = _recognise(path, content, state)
        args = implied | args
    architecture, preprocess = catalogue.describe(arch, classes=2)
    architecture = replace(architecture, args=architecture.args | args)
    architecture = replace(architecture, classes=_count_classes(state, architecture))
    if architecture.classes < 2:
        raise BadInput(
            f"{path} has one output, and pipe takes a softmax over two or more. For a sigmoid head, put a "
            "row of zeros in front of its weight and bias, which gives the same probabilities."
        )
    if "transform_input" in architecture.args.keys() - args.keys():
        events.note(f"Assuming that {arch} was made with transform_input=True, as its published weights are.")
    model = catalogue.build(architecture)
    expected = model.state_dict()
    state = _as_for(architecture, state, expected)
    if found := transfer.misfits(state, expected):
        raise BadInput(
            f"{path} does not fit {architecture.name}. Keys {found}. Check --arch and --model-arg."
        )
    transfer.load(model, state)
    return Pretrained(model.eval(), architecture, preprocess, labels=None)


def _state_in(path: Path, content: Any) -> State:
    nested = [content.get(name) for name in _CONTAINERS] if isinstance(content, dict) else []
    for state in (content, *nested):
        if isinstance(state, dict) and state and all(map(torch.is_tensor, state.values())):
            return {_WRAPPERS.sub("", str(key)): tensor for key, tensor in state.items()}
    raise BadInput(f"{path} has no state dict, either at the top or under {', '.join(_CONTAINERS)}.")


def _as_for(architecture: Architecture, state: State, expected: State) -> State:
    if architecture.args.get("aux_logits") is False:
        from pipeline.models.from_torchvision import AUXILIARY_HEADS

        state = {key: tensor for key, tensor in state.items() if not key.startswith(AUXILIARY_HEADS)}
    return {key: tensor for key, tensor in expected.items() if key.endswith(_COUNTER)} | state


def _count_classes(state: State, architecture: Architecture) -> int:
    head = transfer.head_of(catalogue.build(architecture), architecture)
    return next((len(state[key]) for key in head if key in state and state[key].ndim), architecture.classes)


def _recognise(path: Path, content: Any, state: State) -> tuple[str, dict[str, Any]]:
    if isinstance(named := content.get("arch"), str):
        with suppress(BadInput):
            return catalogue.full_name(named), {}
    events.begin(f"Finding the architecture of {path}", minor=True)
    for name, args in catalogue.recognisable():
        usual, _ = catalogue.describe(name, classes=2)
        architecture = replace(usual, args=usual.args | args)
        expected = catalogue.outline(architecture).state_dict()
        found = _as_for(architecture, state, expected)
        if found.keys() == expected.keys():
            sized = catalogue.outline(replace(architecture, classes=_count_classes(state, architecture)))
            if not transfer.misfits(found, sized.state_dict()):
                events.note(f"Taking {path} as {name}, which its keys and shapes fit.")
                return name, args
    raise BadInput(f"{path} fits no CIFAR ResNet or torchvision model. Say what it holds with --arch.")
