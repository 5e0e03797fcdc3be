"""Simulates fp16 and bf16 as a GPU computes them. A CPU engine upcasts to fp32, which hides overflow."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.bundle.store import Bundle
from pipeline.images.preprocessing import Floats
from pipeline.models import weights
from pipeline.precisions.registry import PRECISIONS
from stages.explain.records import LayerNoise, decibels

_POOR_SNR_DB = 20


@dataclass
class _LayerStats:
    """Sums of squares over all the batches, and the largest magnitude that was seen."""

    signal: float = 0.0
    own_noise: float = 0.0
    total_noise: float = 0.0
    peak: float = 0.0
    fp32_outputs: list[Tensor] = field(default_factory=list)
    """The outputs that are still to be compared with those of the rounded model."""


@torch.no_grad()
def logits(bundle: Bundle, precision: str, keep_float: Sequence[str], batches: Iterator[Floats]) -> Floats:
    model = _rounded_model(bundle, _dtype(precision), keep_float)
    return np.concatenate([model(torch.from_numpy(images)).numpy() for images in batches])


def rank(
    bundle: Bundle, precision: str, keep_float: Sequence[str], batches: Iterator[Floats]
) -> list[LayerNoise]:
    """Return the faulty layers in execution order, and then the others from the noisiest."""
    stats = _compare_with_fp32(bundle, _dtype(precision), keep_float, batches)
    layers = [_layer_noise(name, layer_stats, precision) for name, layer_stats in stats.items()]
    return sorted(layers, key=lambda layer: -math.inf if layer.fault else layer.own_snr_db)


def _layer_noise(name: str, stats: _LayerStats, precision: str) -> LayerNoise:
    own_snr_db = decibels(stats.signal, stats.own_noise)
    total_snr_db = decibels(stats.signal, stats.total_noise)
    largest = torch.finfo(_dtype(precision)).max
    fault = None
    if stats.peak > largest:
        fault = f"overflows {precision}: it reaches {stats.peak:.3g}, and the maximum is {largest:,.0f}"
    elif own_snr_db < _POOR_SNR_DB:
        fault = f"has values too small for {precision}"
    return LayerNoise(name, own_snr_db, total_snr_db, fault, keep_float=[name], peak=stats.peak)


@torch.no_grad()
def _compare_with_fp32(
    bundle: Bundle, dtype: torch.dtype, keep_float: Sequence[str], batches: Iterator[Floats]
) -> dict[str, _LayerStats]:
    """Run the fp32 model and the rounded one, and return each layer's statistics in execution order."""
    fp32_model = weights.restore(bundle)
    rounded_model = _rounded_model(bundle, dtype, keep_float)
    rounded_modules = dict(rounded_model.named_modules())
    stats: dict[str, _LayerStats] = defaultdict(_LayerStats)
    is_running_one_layer = False

    def after_fp32_layer(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal is_running_one_layer
        if not torch.is_tensor(output):
            return
        layer = stats[name]
        tensors = [output, *filter(torch.is_tensor, inputs), *_own_tensors(module)]
        layer.peak = max(layer.peak, *(float(tensor.abs().max()) for tensor in tensors))
        # Given the fp32 inputs, the rounded layer shows only its own noise.
        is_running_one_layer = True
        rounded_output = rounded_modules[name](*inputs)
        is_running_one_layer = False
        layer.signal += _energy(output)
        layer.own_noise += _energy(rounded_output - output)
        layer.fp32_outputs.append(output.clone())  # the next operator may work in place

    def after_rounded_layer(name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
        layer = stats.get(name)
        if layer and layer.fp32_outputs and not is_running_one_layer:
            layer.total_noise += _energy(output - layer.fp32_outputs.pop(0))

    in_float = _modules_within(fp32_model, keep_float)
    for name, module in fp32_model.named_modules():
        if _is_leaf_with_weights(module) and module not in in_float:
            module.register_forward_hook(partial(after_fp32_layer, name))
            rounded_modules[name].register_forward_hook(partial(after_rounded_layer, name))
    for images in batches:
        fp32_model(torch.from_numpy(images))
        rounded_model(torch.from_numpy(images))
    return stats


def _rounded_model(bundle: Bundle, dtype: torch.dtype, keep_float: Sequence[str]) -> nn.Module:
    """Return the model with each layer's weights, input and output rounded. It accumulates in fp32."""

    def rounded(value: Any) -> Any:
        return value.to(dtype).float() if torch.is_tensor(value) and value.is_floating_point() else value

    model = weights.restore(bundle)
    in_float = _modules_within(model, keep_float)
    for module in model.modules():
        if module in in_float or not _own_tensors(module):
            continue
        for tensor in _own_tensors(module):
            tensor.data = rounded(tensor.data)
        module.register_forward_pre_hook(lambda _module, inputs: tuple(map(rounded, inputs)))
        module.register_forward_hook(lambda _module, _inputs, output: rounded(output))
    return model


def _own_tensors(module: nn.Module) -> list[Tensor]:
    """Return the module's floating-point parameters and buffers, without those of its children."""
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return list(filter(torch.is_floating_point, tensors))


def _is_leaf_with_weights(module: nn.Module) -> bool:
    _, *descendants = module.modules()
    return bool(_own_tensors(module)) and not any(map(_own_tensors, descendants))


def _modules_within(model: nn.Module, names: Sequence[str]) -> set[nn.Module]:
    """Return the named modules and all their descendants."""
    return {inner for name, module in model.named_modules() if name in names for inner in module.modules()}


def _energy(values: Tensor) -> float:
    return float(values.double().square().sum())


def _dtype(precision: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(PRECISIONS[precision].torch_dtype))
    return dtype
