"""Traces a module into a Program, by recording the operators that it calls.

Unlike torch.export, this works on TorchScript too. Tracing at two batch sizes shows which integer arguments
depend on the batch size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline import events
from pipeline.errors import BadInput
from pipeline.models.capture.program import IMAGES, Program

_DATA_DEPENDENT_OPS = ("item", "is_nonzero", "_local_scalar_dense", "equal", "nonzero")


def capture(model: nn.Module, image_shape: tuple[int, ...]) -> Program:
    # In inference mode, operators such as `linear` are recorded without being decomposed.
    with torch.inference_mode(), torch.jit.optimized_execution(False), _unfused_attention(model):  # type: ignore[attr-defined]
        for_two = _record(model, torch.zeros(2, *image_shape), warn=True)
        for_three = _record(model, torch.zeros(3, *image_shape), warn=False)
    steps = _generalize_batch(for_two.steps, for_three.steps)
    state = {key: tensor.clone() for key, tensor in for_two.state.items()}
    return Program(steps, for_two.output, state)


def find_scores(output: Any, *, warn: bool = False) -> Tensor:
    """Return the class scores in a model's output: the tensor named `logits`, or else the first vector."""
    tensors = list(_named_tensors(output))
    if not tensors:
        raise BadInput("The model is not an image classifier: it does not return a tensor of class scores.")
    named_logits = [(name, tensor) for name, tensor in tensors if name == "logits"]
    vectors = [(name, tensor) for name, tensor in tensors if _may_be_scores(tensor)]
    candidates = named_logits or vectors or tensors[:1]
    widths = [math.prod(tensor.shape[1:]) for _, tensor in candidates]
    if len(set(widths)) > 1:
        raise BadInput(
            f"The model returns outputs of {' and '.join(map(str, widths))} numbers. Make it return the "
            "class scores alone, or in a dict under 'logits'."
        )
    name, scores = candidates[0]
    if warn and len(candidates) > 1:
        first = f"the first, '{name}'," if name else "the first"
        events.warn(
            f"The model returns {len(candidates)} outputs of {widths[0]} numbers, and {first} is taken as "
            "the class scores. To use another, return it alone, or in a dict under 'logits'."
        )
    return scores


def _named_tensors(output: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a nested output, each with the nearest key or field name above it."""
    if isinstance(output, Tensor):
        yield name, output
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        yield from _named_tensors(output._asdict())
    elif is_dataclass(output) and not isinstance(output, dict):
        yield from _named_tensors({field.name: getattr(output, field.name) for field in fields(output)})
    elif isinstance(output, dict):
        for key, value in output.items():
            yield from _named_tensors(value, str(key))
    elif isinstance(output, tuple | list):
        for item in output:
            yield from _named_tensors(item, name)


def _may_be_scores(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 0 and sum(size > 1 for size in tensor.shape[1:]) <= 1


@contextmanager
def _unfused_attention(model: nn.Module) -> Iterator[None]:
    """Turn off fused attention, which cannot be exported. In TorchScript, only needing gradients does so."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    scripts = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
    for script in scripts:
        for parameter in script.parameters(recurse=False):
            parameter.requires_grad_(parameter.is_floating_point())
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.set_grad_enabled(bool(scripts)):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _record(model: nn.Module, images: Tensor, *, warn: bool) -> Program:
    find_scores(model(images.clone()), warn=warn)  # not recorded, since a first call may fill caches
    recorder = _Recorder(model, images)
    with recorder:
        scores = find_scores(model(images))
    recorder.program.output = recorder.encode(scores).get("value", "")
    if not recorder.program.output:
        raise BadInput(
            "The model's output does not come from PyTorch's operators. Export it to ONNX, and load that."
        )
    return recorder.program


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.program = Program()
        # Both maps go by id. They hold the tensors too, so that no id is reused.
        weights = chain(model.named_parameters(), model.named_buffers())
        self._weights = {id(tensor): (name, tensor) for name, tensor in weights}
        self._values = {id(images): (IMAGES, images)}
        self._input_dependent = {id(images): True}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        op = func.name().removeprefix("aten::").partition(".")[0]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        depends_on_input = any(
            isinstance(leaf, Tensor) and self._input_dependent.get(id(leaf), False) for leaf in leaves
        )
        if op in _DATA_DEPENDENT_OPS and depends_on_input:
            raise BadInput(
                "The model branches on the values of its input, so it cannot be captured as one graph. "
                "Use torch.where."
            )
        if not isinstance(result, Tensor | tuple | list):
            return result
        step = {
            "op": f"{op}.{func._overloadname}",
            "args": self.encode(args),
            "kwargs": {key: self.encode(value) for key, value in kwargs.items()},
        }
        outputs = [result] if isinstance(result, Tensor) else result
        names = [f"{len(self.program.steps)}.{index}" for index in range(len(outputs))]
        for name, output in zip(names, outputs, strict=True):
            self._values[id(output)] = (name, output)
            self._input_dependent[id(output)] = depends_on_input
        step["out"] = names[0] if isinstance(result, Tensor) else names
        self.program.steps.append(step)
        return result

    def encode(self, value: Any) -> Any:
        """Return an operator's argument in the program's format."""
        if isinstance(value, Tensor):
            if id(value) in self._values:
                return {"value": self._values[id(value)][0]}
            name, _ = self._weights.setdefault(id(value), (f"constant_{len(self._weights)}", value))
            return self.program.add_weight(name, value)
        if isinstance(value, tuple | list):
            return [self.encode(item) for item in value]
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        return value


def _generalize_batch(two: Any, three: Any) -> Any:
    """Merge the traces of batch sizes 2 and 3. An integer that differs becomes linear in the batch size."""
    if type(two) is type(three) is int and two != three:
        slope = three - two
        return {"batch": [slope, two - 2 * slope]}
    if type(two) is type(three) is list and len(two) == len(three):
        return list(map(_generalize_batch, two, three))
    if type(two) is type(three) is dict and two.keys() == three.keys():
        return {key: _generalize_batch(two[key], three[key]) for key in two}
    if repr(two) != repr(three):
        raise BadInput(
            "The model runs different operators for different batch sizes. Make it treat every batch alike."
        )
    return two
