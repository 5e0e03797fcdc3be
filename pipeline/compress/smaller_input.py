"""Makes a model's graph take a smaller image. Only a transformer needs changing for that."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.capture.program import Program
from pipeline.models.graph_classifier import ProgramClassifier
from pipeline.onnx_io import graphs
from pipeline.onnx_io.ort_session import open_session, run_batches

Size = tuple[int, int]

_MIN_PATCH = 8  # a convolutional network may start with patches of 4
_MAX_EXTRA_TOKENS = 8  # a class token, a distillation token, and registers


def patch_size(program: Program) -> int | None:
    """Return the side of a patch, if the first convolution cuts the image into patches."""
    first = next((step for step in program.steps if step["op"].startswith("conv2d")), None)
    if first is None or len(first["args"]) < 4 or "weight" not in first["args"][1]:
        return None
    kernel = program.state[first["args"][1]["weight"]].shape[-1]
    stride = first["args"][3][0]
    return _as_patch(kernel, stride)


def patch_size_of_module(model: nn.Module) -> int | None:
    for layer in model.modules():
        if isinstance(layer, ProgramClassifier):
            return patch_size(layer.program)
        if isinstance(layer, nn.Conv2d):
            return _as_patch(layer.kernel_size[-1], layer.stride[-1])
    return None


def _as_patch(kernel: int, stride: int) -> int | None:
    return kernel if kernel == stride >= _MIN_PATCH else None


def resized(program: Program, old_size: Size, size: Size, classes: int) -> Program | None:
    """Return a program for images of `size`, or None if this model's shapes cannot be changed."""
    for attempt in _attempts(program, old_size, size):
        try:
            with torch.no_grad():
                logits = attempt.module()(torch.zeros(2, 3, *size))
        except (RuntimeError, IndexError):
            continue
        if logits.shape == (2, classes):
            return attempt
    return None


def resized_onnx(original: onnx.ModelProto, size: Size, classes: int) -> onnx.ModelProto | None:
    """Return a copy for images of `size`, or None unless its operators take that size as they are."""
    model = graphs.without_dead_nodes(original)  # a copy, without the shapes of its tensors
    for axis, side in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], size, strict=True):
        axis.dim_value = side
    try:
        logits = run_batches(open_session(model.SerializeToString()), [np.zeros((2, 3, *size), np.float32)])
    except Exception:  # ONNX Runtime's exceptions share no base class
        return None
    return model if logits.shape == (2, classes) else None


def _attempts(program: Program, old_size: Size, size: Size) -> Iterator[Program]:
    """Yield the least changed first, since a number of tokens may equal a number of channels by chance."""
    yield program
    patch = patch_size(program)
    if patch is None:
        return
    old_grid = (old_size[0] // patch, old_size[1] // patch)
    grid = (size[0] // patch, size[1] // patch)
    state = {key: _with_positions_resampled(tensor, old_grid, grid) for key, tensor in program.state.items()}
    old_patches = math.prod(old_grid)
    patches = math.prod(grid)
    token_counts = {old_patches + extra: patches + extra for extra in range(1, _MAX_EXTRA_TOKENS + 1)}
    for lengths in (token_counts, token_counts | {old_patches: patches}):
        steps = [step | {"args": _with_lengths(step["args"], lengths)} for step in program.steps]
        yield Program(steps, program.output, state)


def _with_positions_resampled(weight: Tensor, old_grid: Size, grid: Size) -> Tensor:
    """Resample a position embedding, which is a grid or a row of tokens. Other weights stay as they are."""
    if weight.ndim == 4 and len(weight) == 1 and weight.shape[2:] == old_grid:
        return _resample(weight, grid)
    extra_tokens = weight.shape[1] - math.prod(old_grid) if weight.ndim == 3 else -1
    if not 0 <= extra_tokens <= _MAX_EXTRA_TOKENS or len(weight) != 1:
        return weight
    as_grid = weight[:, extra_tokens:].transpose(1, 2).unflatten(2, old_grid)
    as_tokens = _resample(as_grid, grid).flatten(2).transpose(1, 2)
    return torch.cat([weight[:, :extra_tokens], as_tokens], dim=1)


def _resample(embedding: Tensor, grid: Size) -> Tensor:
    return functional.interpolate(embedding, grid, mode="bicubic", antialias=True).contiguous()


def _with_lengths(argument: Any, lengths: Mapping[int, int]) -> Any:
    """Replace these integers throughout a step's arguments."""
    if isinstance(argument, list):
        return [_with_lengths(item, lengths) for item in argument]
    if isinstance(argument, dict) and "batch" in argument:
        return {"batch": _with_lengths(argument["batch"], lengths)}
    return lengths.get(argument, argument) if type(argument) is int else argument
