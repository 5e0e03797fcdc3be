"""Loads a state dict into a model, and describes the keys that do not fit."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

State = dict[str, Tensor]

_WRAPPER_NAMES = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel and torch.compile, at any depth
_LIGHTNING_PREFIX = re.compile(r"^(model\.)+")
COUNTERS = ("num_batches_tracked", "n_averaged")  # not every version saves them, and inference needs neither


def load(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    # The model's own dict carries version metadata, which a plain dict lacks and MNASNet requires.
    versioned = model.state_dict()
    versioned.clear()
    versioned.update(state)
    model.load_state_dict(versioned)


def mask_keys(model: nn.Module) -> set[str]:
    """Return the buffers that hold infinities by design, as an attention mask does."""
    return {key for key, buffer in model.named_buffers(remove_duplicate=False) if buffer.isinf().any()}


def mismatched_keys(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str:
    """Describe the keys that are missing, left over or of another shape. Return "" if there are none."""
    shared = expected.keys() & state.keys()
    mismatches = {
        "missing": expected.keys() - state.keys(),
        "left over": state.keys() - expected.keys(),
        "of another shape": {key for key in shared if state[key].shape != expected[key].shape},
    }
    return "; ".join(f"{problem}: {abbreviate(keys)}" for problem, keys in mismatches.items() if keys)


def strip_wrappers(key: str) -> str:
    return _LIGHTNING_PREFIX.sub("", _WRAPPER_NAMES.sub("", key))


def without_counters(state: State) -> State:
    return {key: tensor for key, tensor in state.items() if not key.endswith(COUNTERS)}


def abbreviate(keys: Iterable[str]) -> str:
    names = sorted(keys)
    shown = ", ".join(names[:2])
    return f"{shown} and {len(names) - 2} more" if len(names) > 2 else shown
