"""Lists a model's layers in running order, with their output shapes, parameters and multiply-adds."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


@dataclass
class LayerSummary:
    name: str
    kind: str
    shape: list[int] | None = None
    """The shape of its output for one image."""
    parameters: int = 0
    multiply_adds: int = 0
    """Counts convolutions and matrix products only, and excludes the layers inside this one."""
    block: int | None = None


def trace(model: nn.Module, shape: tuple[int, ...], blocks: dict[str, int]) -> list[LayerSummary]:
    """Return a row for each call of a leaf module, and of any other with parameters or work of its own."""
    calls = _record_calls(model, shape)
    first_calls = {call.name: call for call in reversed(calls)}
    for key, parameter in model.named_parameters():
        owner = key
        while owner not in first_calls:
            owner = owner.rpartition(".")[0]
        call = first_calls[owner]
        call.parameters += parameter.numel()
        call.block = call.block or blocks.get(key)
    parents = {name.rpartition(".")[0] for name, _ in model.named_modules() if name}
    return [
        call
        for call in calls
        if call.parameters or call.multiply_adds or (call.name not in parents and call.kind != "Identity")
    ]


def _record_calls(model: nn.Module, shape: tuple[int, ...]) -> list[LayerSummary]:
    """Run one image, and return every module call with its output shape and multiply-adds."""
    names = {module: name for name, module in model.named_modules()}
    counter = FlopCounterMode(display=False)
    calls: list[LayerSummary] = []
    stack: list[LayerSummary] = []
    counted = 0

    def count_for_current_call() -> None:
        nonlocal counted
        total = counter.get_total_flops() // 2
        if stack:
            stack[-1].multiply_adds += total - counted
        counted = total

    def before_forward(module: nn.Module, _: Any) -> None:
        count_for_current_call()
        call = LayerSummary(names[module], type(module).__name__)
        calls.append(call)
        stack.append(call)

    def after_forward(_: nn.Module, __: Any, output: Any) -> None:
        count_for_current_call()
        first = output[0] if isinstance(output, tuple | list) and output else output
        stack.pop().shape = list(first.shape) if torch.is_tensor(first) else None

    hooks = [module.register_forward_pre_hook(before_forward) for module in names]
    hooks += [module.register_forward_hook(after_forward) for module in names]
    # With gradients on and this backend, attention runs as matrix products, which the counter knows.
    with counter, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        model.eval()(torch.zeros(1, *shape))
    for hook in hooks:
        hook.remove()
    return calls
