"""Loads a state dict into a model, and matches its keys to the model's."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

State = dict[str, Tensor]

# What DataParallel and torch.compile add at any depth, and what Lightning modules put in front.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_HOLDERS = re.compile(r"^(model\.)+")
COUNTERS = ("num_batches_tracked", "n_averaged")  # not every version saves them, and inference needs neither


def load(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Through the model's own dict, whose version marks a plain one lacks and MNASNet insists on."""
    marked = model.state_dict()
    marked.clear()
    marked.update(state)
    model.load_state_dict(marked)


def mismatched_keys(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str:
    """In words, the keys of `state` that are not as expected. Empty if it fits."""
    faults = {
        "missing": expected.keys() - state.keys(),
        "left over": state.keys() - expected.keys(),
        "of another shape": {
            k for k in expected.keys() & state.keys() if state[k].shape != expected[k].shape
        },
    }
    return "; ".join(f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys)


def aligned(state: State, expected: State) -> State:
    """Under the model's own keys, wherever the two differ only in what wrapped them. Counters are dropped."""
    own = {bare(key): key for key in expected}
    found = {bare(key): tensor for key, tensor in state.items() if not key.endswith(COUNTERS)}
    if len(found) < sum(not key.endswith(COUNTERS) for key in state) or len(own) < len(expected):
        return state  # two keys would become one
    # A holder of any other name, as in backbone.conv1.weight.
    holders = {key.removesuffix(name) for name in list(own)[:1] for key in found if key.endswith(f".{name}")}
    if holders and own.keys().isdisjoint(found):
        found = {key.removeprefix(min(holders, key=len)): tensor for key, tensor in found.items()}
    return {own.get(key, key): tensor for key, tensor in found.items()}


def bare(key: str) -> str:
    return _HOLDERS.sub("", _WRAPPERS.sub("", key))


def fits(state: State, expected: State) -> bool:
    wanted = {key: tensor for key, tensor in expected.items() if not key.endswith(COUNTERS)}
    return not mismatched_keys(aligned(state, wanted), wanted)


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
