"""Other people's checkpoints. Opening one runs no code from it, and every key must find its place."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pipeline import events
from pipeline.errors import BadInput, near_matches
from pipeline.models import heads, state_dicts
from pipeline.models.checkpoints import file_kinds, unpickle
from pipeline.models.checkpoints.recognize import recognize
from pipeline.models.state_dicts import State
from pipeline.models.zoo import registry
from pipeline.models.zoo.pretrained import Pretrained

_CONTAINERS = (
    "state_dict",
    "model_state_dict",
    "model",
    "net",
    "model_state",
    "weights",
    "state_dict_ema",
    "model_ema",
)


def load_checkpoint(path: Path, arch: str | None, args: dict[str, Any] | None = None) -> Pretrained:
    return model_in(path, read(path), arch, args or {})


def read(path: Path) -> Any:
    kind = file_kinds.kind_of(path)
    if kind in (file_kinds.TORCHSCRIPT, file_kinds.EXPORTED, file_kinds.ONNX):
        raise BadInput(
            f"{path} is {kind}, and not a checkpoint of weights. Give it to `pipe load` by itself."
        )
    try:
        if kind == file_kinds.SAFETENSORS:
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            return unpickle.load(file)
    except unpickle.HoldsCode as error:
        raise BadInput(
            f"{path} holds code as well as tensors: opening it would run {error}. "
            "If you trust whoever made it, give `pipe load` --trust."
        ) from error
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        if isinstance(error, PermissionError):
            raise
        raise BadInput(
            f"{path} is damaged, is cut short, or is not a checkpoint. Fetch it again, or save the weights "
            "with torch.save(model.state_dict(), FILE)."
        ) from error


def model_in(
    path: Path, content: Any, arch: str | None, args: dict[str, Any], key: str | None = None
) -> Pretrained:
    """With no `arch`, it is the one that the file names, or else the one that its keys and shapes fit."""
    state = state_in(path, content, key)
    if arch is None:
        arch, implied = recognize(path, content, state, args)
        args = implied | args
    architecture, preprocess = registry.describe(arch, classes=2)
    architecture = replace(architecture, args=architecture.args | args)
    if architecture.args.get("aux_logits") is False:
        state = without_auxiliary_heads(state)
    state = state_dicts.aligned(state, registry.outline(architecture).state_dict())
    architecture = replace(architecture, classes=heads.count_classes(state, architecture))
    if architecture.classes < 2:
        raise BadInput(
            f"{path} has one output, and pipe takes a softmax over two or more. For a sigmoid head, put a "
            "row of zeros in front of its weight and bias, which gives the same probabilities."
        )
    if "transform_input" in architecture.args.keys() - args.keys():
        events.note(f"Assuming that {arch} was made with transform_input=True, as its published weights are.")
    model = registry.build(architecture)
    fill(model, state, f"{path} does not fit {architecture.name}", "Check --arch, --model-arg and --size.")
    return Pretrained(model.eval(), architecture, preprocess, labels=None)


def fill(model: torch.nn.Module, state: State, misfit: str, remedy: str) -> None:
    expected = model.state_dict()
    state = state_dicts.aligned(state, expected) | {
        key: t for key, t in expected.items() if key.endswith(state_dicts.COUNTERS)
    }
    if found := state_dicts.mismatched_keys(state, expected):
        raise BadInput(f"{misfit}. Keys {found}. {remedy}")
    state_dicts.load(model, state)


def state_in(path: Path, content: Any, key: str | None = None) -> State:
    found = _states_in(content)
    if key is not None and key not in found:
        choices = (
            near_matches(key, found) or f" It has {', '.join(filter(None, found)) or 'none under any key'}."
        )
        raise BadInput(f"{path} has no weights under '{key}'.{choices}")
    if not found:
        if whole_model_in(content) is not None:
            raise BadInput(
                f"{path} is a whole pickled model, and opening that runs its code. "
                "If you trust whoever made it, give `pipe load` --trust."
            )
        raise BadInput(f"{path} has no state dict, at the top or under any key. Save model.state_dict().")
    usual = [name for name in ("", *_CONTAINERS) if name in found]
    if key is None and not usual and len(found) > 1:
        raise BadInput(f"{path} has weights under {' and '.join(found)}. Choose with `pipe load --key`.")
    chosen = key if key is not None else (usual or list(found))[0]
    if key is None and (others := [name for name in found if name != chosen and len(found[name]) > 1]):
        events.note(
            f"Taking the weights under '{chosen}'. For those under '{others[0]}', load it with --key "
            f"{others[0]}."
        )
    for name in (
        name for name, tensor in found[chosen].items() if tensor.is_floating_point() and tensor.isnan().any()
    ):
        raise BadInput(
            f"{name} in {path} is not a number, as after a run that diverged. Use an earlier checkpoint."
        )
    return found[chosen]


def whole_model_in(content: Any, key: str | None = None) -> Any:
    places = (
        [content.get(name) for name in ([key] if key else _CONTAINERS)] if isinstance(content, dict) else []
    )
    return next(filter(unpickle.is_module, (content, *places)), None)


def without_auxiliary_heads(state: State) -> State:
    from pipeline.models.zoo.from_torchvision import AUXILIARY_HEADS

    return {
        key: tensor for key, tensor in state.items() if not state_dicts.bare(key).startswith(AUXILIARY_HEADS)
    }


def _states_in(content: Any) -> dict[str, State]:
    """By the key that each is under, which for one at the top is empty."""

    def is_state(value: Any) -> bool:
        is_named = isinstance(value, dict) and all(isinstance(key, str) for key in value)
        return is_named and bool(value) and all(map(torch.is_tensor, value.values()))

    if is_state(content):
        return {"": content}
    if not isinstance(content, dict) or unpickle.is_module(content):
        return {}
    found = {str(key): value for key, value in content.items() if is_state(value)}
    return found | {
        str(key): each.state_dict() for key, each in content.items() if isinstance(each, torch.nn.Module)
    }
