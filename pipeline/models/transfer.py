"""Moving weights from one model to another that may have a different head."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from pipeline.bundle.architecture import Architecture
from pipeline.models import catalogue

State = dict[str, Tensor]


def head_of(model: nn.Module, architecture: Architecture) -> list[str]:
    """The head's keys: whatever changes shape when the number of classes does."""
    other = catalogue.outline(replace(architecture, classes=2 + (architecture.classes == 2))).state_dict()
    return [key for key, tensor in model.state_dict().items() if tensor.shape != other[key].shape]


def new_layers(model: nn.Module, architecture: Architecture) -> list[str]:
    """The keys that are always trained: the head's, and those of any layers that the model counts with it."""
    others = getattr(model, "NEW_LAYERS", ())
    return [key for key in model.state_dict() if key.startswith(others)] + head_of(model, architecture)


def count_classes(state: Mapping[str, Tensor], architecture: Architecture) -> int:
    head = head_of(catalogue.outline(architecture), architecture)
    return next((len(state[key]) for key in head if key in state and state[key].ndim), architecture.classes)


def load(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Through the model's own dict, whose version marks a plain one lacks and MNASNet insists on."""
    marked = model.state_dict()
    marked.clear()
    marked.update(state)
    model.load_state_dict(marked)


def misfits(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str:
    """In words, the keys of `state` that are not as expected. Empty if it fits."""
    faults = {
        "missing": expected.keys() - state.keys(),
        "left over": state.keys() - expected.keys(),
        "of another shape": {
            k for k in expected.keys() & state.keys() if state[k].shape != expected[k].shape
        },
    }
    return "; ".join(f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys)


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
