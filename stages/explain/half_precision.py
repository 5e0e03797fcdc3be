"""fp16 and bf16 as a GPU would compute them. A CPU engine widens to fp32, which hides overflow."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.bundle.store import Bundle
from pipeline.images.preprocessing import Floats
from pipeline.models import weights
from pipeline.precisions.registry import PRECISIONS
from stages.explain.findings import Layer, decibels

_POOR_DB = 20


def _own_tensors(module: nn.Module) -> list[Tensor]:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return list(filter(torch.is_floating_point, own))


def _modules_named(model: nn.Module, names: Sequence[str]) -> set[nn.Module]:
    """With all the modules inside them."""
    return {inner for name, module in model.named_modules() if name in names for inner in module.modules()}


def _narrowed(bundle: Bundle, dtype: torch.dtype, kept: Sequence[str]) -> nn.Module:
    """Each module with weights has them, its input and its output rounded. The sums within stay exact."""

    def rounded(value: Any) -> Any:
        return value.to(dtype).float() if torch.is_tensor(value) and value.is_floating_point() else value

    model = weights.restore(bundle)
    spared = _modules_named(model, kept)
    for module in (each for each in model.modules() if each not in spared and _own_tensors(each)):
        for tensor in _own_tensors(module):
            tensor.data = rounded(tensor.data)
        module.register_forward_pre_hook(lambda _, inputs: tuple(map(rounded, inputs)))
        module.register_forward_hook(lambda _, __, output: rounded(output))
    return model


@torch.no_grad()
def logits(bundle: Bundle, precision: str, kept: Sequence[str], batches: Iterator[Floats]) -> Floats:
    model = _narrowed(bundle, _dtype(precision), kept)
    return np.concatenate([model(torch.from_numpy(images)).numpy() for images in batches])


@torch.no_grad()
def rank(bundle: Bundle, precision: str, kept: Sequence[str], batches: Iterator[Floats]) -> list[Layer]:
    """Those that overflow, in the order in which they run, and then the rest from the noisiest."""
    dtype = _dtype(precision)
    exact, narrow = weights.restore(bundle), _narrowed(bundle, dtype, kept)
    spared, twins = _modules_named(exact, kept), dict(narrow.named_modules())
    peaks: dict[str, float] = {}
    energy: dict[str, Any] = defaultdict(lambda: np.zeros(3))  # signal, own noise, total noise
    outputs: dict[str, list[Tensor]] = defaultdict(list)
    is_replaying = False

    def watch(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal is_replaying
        if not torch.is_tensor(output):
            return
        tensors = [output, *filter(torch.is_tensor, inputs), *_own_tensors(module)]
        peaks[name] = max(peaks.get(name, 0), *(float(each.abs().max()) for each in tensors))
        is_replaying = True
        alone = twins[name](*inputs)
        is_replaying = False
        energy[name][:2] += _energy(output), _energy(alone - output)
        outputs[name].append(output.clone())  # the next operator may work in place

    def follow(name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
        if not is_replaying and outputs[name]:
            energy[name][2] += _energy(output - outputs[name].pop(0))

    for name, module in exact.named_modules():
        is_leaf = not any(map(_own_tensors, list(module.modules())[1:]))
        if is_leaf and module not in spared and _own_tensors(module):
            module.register_forward_hook(partial(watch, name))
            twins[name].register_forward_hook(partial(follow, name))
    for images in batches:
        exact(torch.from_numpy(images))
        narrow(torch.from_numpy(images))

    found = []
    for name, peak in peaks.items():
        signal, own, total = energy[name]
        own_db, fault = decibels(signal, own), None
        if peak > torch.finfo(dtype).max:
            fault = (
                f"overflows {precision}: it reaches {peak:.3g}, and {torch.finfo(dtype).max:,.0f} is the most"
            )
        elif own_db < _POOR_DB:
            fault = f"has values too small for {precision}"
        found.append(Layer(name, own_db, decibels(signal, total), fault, [name], peak=peak))
    return sorted(found, key=lambda layer: -math.inf if layer.fault else layer.own_snr_db)


def _energy(values: Tensor) -> float:
    return float(values.double().square().sum())


def _dtype(precision: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(PRECISIONS[precision].torch_dtype))
    return dtype
