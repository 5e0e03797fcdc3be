"""Loads checkpoints that other programs saved. No code from the file runs, and every key must match."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pipeline import events
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, near_matches
from pipeline.models import class_names, heads, state_dicts
from pipeline.models.capture import probing
from pipeline.models.checkpoints import file_kinds, unpickle
from pipeline.models.checkpoints.key_matching import is_training_state, match_keys
from pipeline.models.checkpoints.recognize import recognize, without_unused_heads
from pipeline.models.state_dicts import State
from pipeline.models.zoo import registry
from pipeline.models.zoo.pretrained import Pretrained

_USUAL_KEYS = (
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
    """Load a checkpoint to train or describe. A head of one output needs no labels for that."""
    return model_in(path, read(path), arch, args or {}, has_labels=True)


def read(path: Path) -> Any:
    """Return the content of a PyTorch or safetensors file, without running any code from it."""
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
    except unpickle.UnsafePickle as error:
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
    path: Path,
    content: Any,
    arch: str | None,
    args: dict[str, Any],
    key: str | None = None,
    *,
    has_labels: bool = False,
) -> Pretrained:
    """Build a model and load the checkpoint's weights. With no `arch`, recognize it from the checkpoint."""
    state = state_in(path, content, key)
    if arch is None:
        arch, implied_args = recognize(path, content, state, args)
        args = implied_args | args
    architecture, preprocess = registry.describe(arch, classes=2)
    architecture = replace(architecture, args=architecture.args | args)
    state = without_unused_heads(state, architecture)
    state = _matched(state, registry.build_meta(architecture).state_dict())
    classes = heads.count_classes(state, architecture)
    if classes == 1:
        probing.accept_single_logit(has_labels=has_labels)
        state = heads.with_zero_logit(state, architecture)
    architecture = replace(architecture, classes=max(classes, 2))
    if "transform_input" in architecture.args and "transform_input" not in args:
        events.note(f"Assuming that {arch} was made with transform_input=True, as its published weights are.")
    model = registry.build(architecture)
    remedy = (
        "Check --arch, --model-arg and --size. If it has layers of its own, such as a deeper head, name its "
        f"class: `pipe load my_net.py:Net --weights {path}`."
    )
    load_strict(model, state, f"{path} does not fit {architecture.name}", remedy)
    return Pretrained(model.eval(), architecture, preprocess, labels=None)


def load_strict(model: torch.nn.Module, state: State, problem: str, remedy: str) -> None:
    """Load the weights strictly. If they do not fit, the error gives `problem`, the keys and `remedy`."""
    expected = model.state_dict()
    counters = {key: tensor for key, tensor in expected.items() if key.endswith(state_dicts.COUNTERS)}
    state = _matched(state, expected) | counters
    if mismatches := state_dicts.mismatched_keys(state, expected):
        raise BadInput(f"{problem}. Keys {mismatches}. {remedy}")
    state_dicts.load(model, state)


def state_in(path: Path, content: Any, key: str | None = None) -> State:
    """Return the checkpoint's state dict under `key`, or with no key the most likely one."""
    states = _state_dicts_in(content)
    if key is not None and key not in states:
        known_keys = ", ".join(name for name in states if name) or "none under any key"
        hint = near_matches(key, states) or f" It has {known_keys}."
        raise BadInput(f"{path} has no weights under '{key}'.{hint}")
    if not states:
        if whole_model_in(content) is not None:
            raise BadInput(
                f"{path} is a whole pickled model, and opening that runs its code. "
                "If you trust whoever made it, give `pipe load` --trust."
            )
        raise BadInput(f"{path} has no state dict, at the top or under any key. Save model.state_dict().")
    state = states[_choose_key(path, states) if key is None else key]
    for name, tensor in state.items():
        if tensor.is_floating_point() and tensor.isnan().any() and not is_training_state(name, tensor):
            raise BadInput(
                f"{name} in {path} holds NaN, so training may have diverged. Use an earlier checkpoint."
            )
    return state


def whole_model_in(content: Any, key: str | None = None) -> Any:
    """Return the pickled module at the top of the checkpoint or under a key, or None."""
    candidates = [content]
    if isinstance(content, dict):
        keys = [key] if key else _USUAL_KEYS
        candidates += [content.get(name) for name in keys]
    return next(filter(unpickle.is_module, candidates), None)


def stored_labels(content: Any) -> Labels | None:
    """Return the class names beside the weights, or where mmpretrain and Lightning keep them."""
    for keys in ((), ("meta",), ("meta", "dataset_meta"), ("hyper_parameters",)):
        entries = content
        for key in keys:
            entries = entries.get(key) if isinstance(entries, dict) else None
        if isinstance(entries, dict) and (labels := class_names.labels_in(entries)):
            return labels
    return None


def _matched(state: State, expected: State) -> State:
    match = match_keys(state, expected)
    for note in match.notes:
        events.note(note)
    return match.state


def _choose_key(path: Path, states: dict[str, State]) -> str:
    usual = [name for name in ("", *_USUAL_KEYS) if name in states]
    if not usual and len(states) > 1:
        raise BadInput(f"{path} has weights under {' and '.join(states)}. Choose with `pipe load --key`.")
    chosen = usual[0] if usual else next(iter(states))
    others = [name for name, state in states.items() if name != chosen and len(state) > 1]
    if others:
        events.note(
            f"Taking the weights under '{chosen}'. For those under '{others[0]}', load it with --key "
            f"{others[0]}."
        )
    return chosen


def _state_dicts_in(content: Any) -> dict[str, State]:
    """Return the checkpoint's state dicts by key. One at the top level has an empty key."""
    if _is_state_dict(content):
        return {"": content}
    if not isinstance(content, dict) or unpickle.is_module(content):
        return {}
    states = {str(key): value for key, value in content.items() if _is_state_dict(value)}
    for key, value in content.items():
        if isinstance(value, torch.nn.Module):
            states[str(key)] = value.state_dict()
    return states


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    return all(isinstance(key, str) and torch.is_tensor(tensor) for key, tensor in value.items())
