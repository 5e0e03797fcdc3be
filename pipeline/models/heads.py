"""Finds a model's classification head among its state-dict keys."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from pipeline.bundle.architecture import Architecture
from pipeline.models.graph_classifier import HEAD_KEYS, GraphClassifier
from pipeline.models.zoo import registry


def head_of(model: nn.Module, architecture: Architecture) -> list[str]:
    """Return the head's keys: those whose shape changes with the number of classes."""
    if architecture.is_graph:
        return list(HEAD_KEYS) if isinstance(model, GraphClassifier) else []
    other_classes = 3 if architecture.classes == 2 else 2
    other = registry.build_meta(replace(architecture, classes=other_classes)).state_dict()
    return [key for key, tensor in model.state_dict().items() if tensor.shape != other[key].shape]


def new_layers(model: nn.Module, architecture: Architecture) -> list[str]:
    """Return the keys that are always trained: the head's, and those under the model's `NEW_LAYERS`."""
    prefixes = getattr(model, "NEW_LAYERS", ())
    return [key for key in model.state_dict() if key.startswith(prefixes)] + head_of(model, architecture)


def with_zero_logit(state: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Put a row of zeros in front of a head of one output: a softmax over 0 and z is the sigmoid of z."""
    head = head_of(registry.build_meta(architecture), architecture)
    return {
        key: torch.cat([torch.zeros_like(tensor), tensor]) if key in head else tensor
        for key, tensor in state.items()
    }


def count_classes(state: Mapping[str, Tensor], architecture: Architecture) -> int:
    """Return the number of classes that the head in `state` has, or the architecture's if it has no head."""
    for key in head_of(registry.build_meta(architecture), architecture):
        if key in state and state[key].ndim:
            return len(state[key])
    return architecture.classes
