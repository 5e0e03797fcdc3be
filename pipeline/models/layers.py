"""A model's layers in the order in which they run, with what each holds and costs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


@dataclass
class Layer:
    name: str
    kind: str
    shape: list[int] | None = None
    """Of its output for one image."""
    parameters: int = 0
    multiply_adds: int = 0
    """Of convolutions and matrix products, less those of the layers inside it."""
    block: int | None = None


def trace(model: nn.Module, shape: tuple[int, ...], blocks: dict[str, int]) -> list[Layer]:
    """A row for each call of an innermost module, and for any other that has weights or work of its own."""
    names = {module: name for name, module in model.named_modules()}
    counter = FlopCounterMode(display=False)
    calls: list[Layer] = []
    running: list[Layer] = []
    counted = 0

    def charge() -> None:
        nonlocal counted
        total = counter.get_total_flops() // 2
        if running:
            running[-1].multiply_adds += total - counted
        counted = total

    def enter(module: nn.Module, _: Any) -> None:
        charge()
        calls.append(Layer(names[module], type(module).__name__))
        running.append(calls[-1])

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        charge()
        first = output[0] if isinstance(output, tuple | list) and output else output
        running.pop().shape = list(first.shape) if torch.is_tensor(first) else None

    hooks = [h for m in names for h in (m.register_forward_pre_hook(enter), m.register_forward_hook(leave))]
    # With gradients on and this kernel, attention runs as the matrix products that the counter knows.
    with counter, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        model.eval()(torch.zeros(1, *shape))
    for hook in hooks:
        hook.remove()

    first_calls = {call.name: call for call in reversed(calls)}
    for key, parameter in model.named_parameters():
        owner = key
        while owner not in first_calls:
            owner = owner.rpartition(".")[0]
        first_calls[owner].parameters += parameter.numel()
        first_calls[owner].block = first_calls[owner].block or blocks.get(key)
    parents = {name.rpartition(".")[0] for name in names.values() if name}
    return [
        call
        for call in calls
        if call.parameters or call.multiply_adds or not (call.name in parents or call.kind == "Identity")
    ]
