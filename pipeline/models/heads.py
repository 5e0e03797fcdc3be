"""Finds a model's classification head among its state-dict keys."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from pipeline.bundle.architecture import Architecture
from pipeline.models.zoo import registry


def head_of(model: nn.Module, architecture: Architecture) -> list[str]:
    """The head's keys: whatever changes shape when the number of classes does."""
    other = registry.outline(replace(architecture, classes=2 + (architecture.classes == 2))).state_dict()
    return [key for key, tensor in model.state_dict().items() if tensor.shape != other[key].shape]


def new_layers(model: nn.Module, architecture: Architecture) -> list[str]:
    """The keys that are always trained: the head's, and those of any layers that the model counts with it."""
    others = getattr(model, "NEW_LAYERS", ())
    return [key for key in model.state_dict() if key.startswith(others)] + head_of(model, architecture)


def count_classes(state: Mapping[str, Tensor], architecture: Architecture) -> int:
    head = head_of(registry.outline(architecture), architecture)
    return next((len(state[key]) for key in head if key in state and state[key].ndim), architecture.classes)
