"""Optimizers. Their state is stored by parameter name, so it does not depend on the parameter groups."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from pipeline.training.settings import TrainSettings

NamedState = dict[str, dict[str, Any]]


def create(model: nn.Module, settings: TrainSettings, lr_scales: Mapping[str, float]) -> Optimizer:
    """`lr_scales` has a factor on the learning rate for each parameter that does not take it whole."""
    parameters_by_group = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_exempt = settings.optimizer == "adamw" and parameter.ndim <= 1  # a bias or a norm
            weight_decay = 0.0 if is_exempt else settings.weight_decay
            parameters_by_group[weight_decay, lr_scales.get(name, 1.0)].append(parameter)
    groups = [
        {"params": parameters, "weight_decay": weight_decay, "lr_scale": lr_scale}
        for (weight_decay, lr_scale), parameters in parameters_by_group.items()
    ]
    if settings.optimizer == "sgd":
        return _sgd(groups, settings, fused=_is_on_cuda(model))
    adam = Adam if settings.optimizer == "adam" else AdamW
    return adam(groups, settings.lr, (settings.momentum, 0.999), fused=True)


def _is_on_cuda(model: nn.Module) -> bool:
    return next(model.parameters()).is_cuda


def _sgd(groups: list[dict[str, Any]], settings: TrainSettings, *, fused: bool) -> Optimizer:
    """The fused kernel skips a step with infinite gradients by itself, so fp16 need not wait for the GPU."""
    momentum = settings.momentum
    nesterov = settings.nesterov and momentum > 0
    optimizer = SGD(groups, settings.lr, momentum, nesterov=nesterov, foreach=not fused, fused=fused)
    if fused and momentum:  # if it skipped the first step, it would leave its buffers uninitialized
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def layer_scales(block_numbers: Mapping[str, int], layer_decay: float, *, has_head: bool) -> dict[str, float]:
    """Return `lr_scales` by timm's rule: `layer_decay` to the power of a block's distance from the top."""
    top = max(block_numbers.values(), default=0) + has_head
    return {name: layer_decay ** (top - block) for name, block in block_numbers.items()}


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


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
    fresh = optimizer.state_dict()
    optimizer.load_state_dict(fresh | {"state": fresh["state"] | state_by_index})


def _match_layout(value: Any, parameter: nn.Parameter) -> Any:
    """Fused kernels walk raw memory, so a moment must have the memory format of its parameter."""
    is_moment = torch.is_tensor(value) and value.shape == parameter.shape
    return torch.empty_like(parameter).copy_(value) if is_moment else value
