"""Optimizers. Their state is stored by parameter name, so it does not depend on the parameter groups."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from pipeline.training.settings import TrainSettings

NamedState = dict[str, dict[str, Any]]


def create(model: nn.Module, settings: TrainSettings) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lr = settings.lr
    decay = settings.weight_decay
    momentum = settings.momentum
    if settings.optimizer == "sgd":
        nesterov = settings.nesterov and momentum > 0
        return SGD(trained, lr, momentum, weight_decay=decay, nesterov=nesterov, foreach=True)
    if settings.optimizer == "adam":
        return Adam(trained, lr, (momentum, 0.999), weight_decay=decay, fused=True)
    groups = [  # AdamW does not decay biases and norms
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr, (momentum, 0.999), fused=True)


def named_state(optimizer: Optimizer, model: nn.Module) -> NamedState:
    return {
        name: optimizer.state[parameter]
        for name, parameter in model.named_parameters()
        if parameter in optimizer.state
    }


def restore(optimizer: Optimizer, model: nn.Module, state: NamedState) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state_by_index = {}
    for index, parameter in enumerate(parameters):
        stored = state.get(names[parameter])
        if stored is not None:
            state_by_index[index] = {key: _match_layout(value, parameter) for key, value in stored.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state_by_index})


def _match_layout(value: Any, parameter: nn.Parameter) -> Any:
    """Fused kernels walk raw memory, so a moment must have the memory format of its parameter."""
    is_moment = torch.is_tensor(value) and value.shape == parameter.shape
    return torch.empty_like(parameter).copy_(value) if is_moment else value
