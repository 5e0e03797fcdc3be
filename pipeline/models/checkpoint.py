"""Other people's checkpoints. Opening one runs no code from it, and every key must find its place."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from pipeline import events
from pipeline.errors import BadInput
from pipeline.models import catalogue
from pipeline.models.architecture import Architecture
from pipeline.models.pretrained import Pretrained

State = dict[str, torch.Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
# What DataParallel and torch.compile add, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def load_checkpoint(path: Path, arch: str) -> Pretrained:
    architecture, preprocess = catalogue.describe(arch, classes=2)
    state = _read_state(path)
    architecture = replace(architecture, classes=_count_classes(state, architecture))
    if architecture.classes < 2:
        raise BadInput(
            f"{path} has one output, and pipe takes a softmax over two or more. For a sigmoid head, put a "
            "row of zeros in front of its weight and bias, which gives the same probabilities."
        )
    if architecture.args.get("aux_logits") is False:
        from pipeline.models.from_torchvision import AUXILIARY_HEADS

        state = {key: tensor for key, tensor in state.items() if not key.startswith(AUXILIARY_HEADS)}
        events.note(f"Assuming that {arch} was made with transform_input=True, as its published weights are.")
    model = catalogue.build(architecture)
    expected = model.state_dict()
    # Checkpoints from before PyTorch 0.4.1 lack this counter, which inference does not use.
    state = {key: t for key, t in expected.items() if key.endswith("num_batches_tracked")} | state
    faults = {
        "missing": expected.keys() - state.keys(),
        "left over": state.keys() - expected.keys(),
        "of another shape": {
            key for key in expected.keys() & state if state[key].shape != expected[key].shape
        },
    }
    if found := "; ".join(f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys):
        raise BadInput(f"{path} does not fit {architecture.name}. Keys {found}. Check --arch.")
    model.load_state_dict(state)
    return Pretrained(model.eval(), architecture, preprocess, labels=None)


def _read_state(path: Path) -> State:
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise BadInput(
            f"{path} is damaged, is not a checkpoint, or holds code as well as tensors. "
            "Save the weights with torch.save(model.state_dict(), FILE)."
        ) from error
    nested = [content.get(name) for name in _CONTAINERS] if isinstance(content, dict) else []
    for state in (content, *nested):
        if isinstance(state, dict) and state and all(map(torch.is_tensor, state.values())):
            return {_WRAPPERS.sub("", str(key)): tensor for key, tensor in state.items()}
    raise BadInput(f"{path} has no state dict, either at the top or under {', '.join(_CONTAINERS)}.")


def _count_classes(state: State, architecture: Architecture) -> int:
    """Read it from the head, which is whatever changes shape when the number of classes does."""
    two, three = (catalogue.build(replace(architecture, classes=n)).state_dict() for n in (2, 3))
    head = [key for key in two if two[key].shape != three[key].shape and key in state and state[key].ndim]
    return len(state[head[0]]) if head else architecture.classes


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
