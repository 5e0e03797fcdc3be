"""The optimiser, with its state kept by parameter name so that it outlives any grouping."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from pipeline.training.settings import TrainSettings

NamedState = dict[str, dict[str, Any]]


def make(model: nn.Module, settings: TrainSettings) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lr, decay, momentum = settings.lr, settings.weight_decay, settings.momentum
    if settings.optimizer == "sgd":
        nesterov = settings.nesterov and momentum > 0
        return SGD(trained, lr, momentum, weight_decay=decay, nesterov=nesterov, foreach=True)
    if settings.optimizer == "adam":
        return Adam(trained, lr, (momentum, 0.999), weight_decay=decay, fused=True)
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr, (momentum, 0.999), fused=True)


def state_of(optimiser: Optimizer, model: nn.Module) -> NamedState:
    return {name: optimiser.state[p] for name, p in model.named_parameters() if p in optimiser.state}


def restore(optimiser: Optimizer, model: nn.Module, state: NamedState) -> None:
    def beside(parameter: nn.Parameter, value: Any) -> Any:
        # Fused kernels walk raw memory, so a moment must be laid out as its parameter is.
        is_moment = torch.is_tensor(value) and value.shape == parameter.shape
        return torch.empty_like(parameter).copy_(value) if is_moment else value

    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    by_position = {
        position: {key: beside(parameter, value) for key, value in state[names[parameter]].items()}
        for position, parameter in enumerate(parameters)
        if names[parameter] in state
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": by_position})
