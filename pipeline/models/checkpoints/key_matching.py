"""Matches a checkpoint's keys to a model's, where they differ only by how the training script held it."""

import re
from typing import NamedTuple

from torch import Tensor

from pipeline.models.state_dicts import State, abbreviate, strip_wrappers, without_counters

_TRAINING_WORDS = {
    *("criterion", "criteria", "crit", "loss", "losses", "lossfn", "ce", "bce"),
    *("metric", "metrics", "acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "confmat"),
    "confusion",
}
_CLASS_WEIGHTS = ("class_weight", "class_weights", "pos_weight")


class KeyMatch(NamedTuple):
    state: State
    notes: list[str]
    """What was renamed or left out, apart from wrappers and counters."""


def match_keys(state: State, expected: State) -> KeyMatch:
    """Give the tensors their expected keys. Any that cannot be placed keep theirs, for a strict load."""
    expected = without_counters(expected)
    weights = without_counters(state)
    full_keys = {strip_wrappers(key): key for key in expected}
    stripped = {strip_wrappers(key): tensor for key, tensor in weights.items()}
    if len(stripped) < len(weights) or len(full_keys) < len(expected):
        return KeyMatch(weights, [])  # two keys would become one
    plain_expected = {key: expected[full_key] for key, full_key in full_keys.items()}
    notes = []
    for step in (_remove_prefix, _remove_training_state, _rename_head):
        stripped, step_notes = step(stripped, plain_expected)
        notes += step_notes
    return KeyMatch({full_keys.get(key, key): tensor for key, tensor in stripped.items()}, notes)


def is_training_state(key: str, tensor: Tensor) -> bool:
    """Whether a loss or a metric holds the tensor. A layer's weight, such as ArcFace's, never counts."""
    if key.endswith("weight") and tensor.ndim > 1:
        return False
    words = re.split(r"[._]", key.lower())
    return key.endswith(_CLASS_WEIGHTS) or not _TRAINING_WORDS.isdisjoint(words)


def _remove_prefix(state: State, expected: State) -> KeyMatch:
    """The model may have been an attribute of another module, as in backbone.conv1.weight."""
    first_key = next(iter(expected), "")
    prefixes = [key.removesuffix(first_key) for key in state if key.endswith(f".{first_key}")]
    if first_key in state or not prefixes:
        return KeyMatch(state, [])
    prefix = min(prefixes, key=len)
    shortened = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    if len(shortened) < len(state):  # two layers, as in backbone.fc and fc
        return KeyMatch(state, [])
    return KeyMatch(shortened, [f"Removed '{prefix}' from the checkpoint's keys."])


def _remove_training_state(state: State, expected: State) -> KeyMatch:
    unused = [key for key, tensor in state.items() if key not in expected and is_training_state(key, tensor)]
    if not unused:
        return KeyMatch(state, [])
    kept = {key: tensor for key, tensor in state.items() if key not in unused}
    return KeyMatch(kept, [f"Left out the state of a loss or a metric: {abbreviate(unused)}."])


def _rename_head(state: State, expected: State) -> KeyMatch:
    """If only the last layer is missing, and one layer of its shape is left over, they are the same."""
    missing = expected.keys() - state.keys()
    left_over = state.keys() - expected.keys()
    if not missing or not left_over:
        return KeyMatch(state, [])
    head = _layer_of(list(expected)[-1])
    saved_head = _layer_of(min(left_over))
    new_keys = {saved_head + key.removeprefix(head): key for key in expected if _layer_of(key) == head}
    if set(new_keys.values()) != missing or new_keys.keys() != left_over:
        return KeyMatch(state, [])
    if any(state[old].shape[1:] != expected[new].shape[1:] for old, new in new_keys.items()):
        return KeyMatch(state, [])
    renamed = {new_keys.get(key, key): tensor for key, tensor in state.items()}
    note = (
        f"Taking the checkpoint's {saved_head} as the head, {head}. This assumes that only pooling and "
        "dropout came before it."
    )
    return KeyMatch(renamed, [note])


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]
