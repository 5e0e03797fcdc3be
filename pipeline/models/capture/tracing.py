"""Turns a live model into a Program, by noting the operators that it calls.

Unlike torch.export, this takes TorchScript too. Two batch sizes show which numbers follow the batch's.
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

_READS_A_VALUE = ("item", "is_nonzero", "_local_scalar_dense", "equal", "nonzero")


def capture(model: nn.Module, shape: tuple[int, ...]) -> Program:
    # In inference mode, operators such as `linear` are seen whole.
    with torch.inference_mode(), torch.jit.optimized_execution(False), _unfused_attention(model):  # type: ignore[attr-defined]
        two, three = (_record(model, torch.zeros(count, *shape)) for count in (2, 3))
    return Program(
        _merged(two.steps, three.steps), two.output, {key: t.clone() for key, t in two.state.items()}
    )


def scores_in(output: Any, *, warns: bool = False) -> Tensor:
    """A model may give its scores alone, under the name `logits`, or first among others of their width."""
    tensors = list(_tensors_in(output))
    if not tensors:
        raise BadInput("The model is no image classifier: it does not return a tensor of class scores.")
    rows = [(name, each) for name, each in tensors if _may_be_scores(each)]
    rows = [(name, each) for name, each in tensors if name == "logits"] or rows or tensors[:1]
    widths = [math.prod(each.shape[1:]) for _, each in rows]
    if len(set(widths)) > 1:
        raise BadInput(
            f"The model gives outputs of {' and '.join(map(str, widths))} numbers. Make it return the class "
            "scores alone, or in a dict under 'logits'."
        )
    if warns and len(rows) > 1:
        name = f", '{rows[0][0]}'," if rows[0][0] else ""
        events.warn(
            f"The model gives {len(rows)} outputs of {widths[0]} numbers, and the first{name} is taken as "
            "the class scores. For another, return it alone, or in a dict under 'logits'."
        )
    return rows[0][1]


def _tensors_in(output: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """At any depth, each with the nearest name that it is under."""
    if isinstance(output, Tensor):
        yield name, output
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        yield from _tensors_in(output._asdict())
    elif is_dataclass(output) and not isinstance(output, dict):
        yield from _tensors_in({each.name: getattr(output, each.name) for each in fields(output)})
    elif isinstance(output, dict):
        for key, each in output.items():
            yield from _tensors_in(each, str(key))
    elif isinstance(output, tuple | list):
        for each in output:
            yield from _tensors_in(each, name)


def _may_be_scores(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 0 and sum(side > 1 for side in tensor.shape[1:]) <= 1


@contextmanager
def _unfused_attention(model: nn.Module) -> Iterator[None]:
    """Fused attention cannot be exported. TorchScript avoids it only where gradients are wanted."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    scripts = [each for each in model.modules() if isinstance(each, torch.jit.ScriptModule)]
    for weight in (each for script in scripts for each in script.parameters(recurse=False)):
        weight.requires_grad_(weight.is_floating_point())
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.set_grad_enabled(bool(scripts)):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _record(model: nn.Module, images: Tensor) -> Program:
    scores_in(model(images.clone()), warns=len(images) == 2)  # a first call may fill caches
    with (recorder := _Recorder(model, images)):
        scores = scores_in(model(images))
    recorder.program.output = recorder.argument(scores).get("value", "")
    if not recorder.program.output:
        raise BadInput(
            "The model's output does not come from PyTorch's operators. Export it to ONNX, and load that."
        )
    return recorder.program


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.program = Program()
        # With the tensors themselves, so that no id is used again.
        self._weights = {
            id(t): (name, t) for name, t in chain(model.named_parameters(), model.named_buffers())
        }
        self._values = {id(images): (IMAGES, images)}
        self._from_pixels = {IMAGES}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        op = func.name().removeprefix("aten::").partition(".")[0]
        tensors = [
            each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)
        ]
        is_live = any(self._values.get(id(each), ("",))[0] in self._from_pixels for each in tensors)
        if op in _READS_A_VALUE and is_live:
            raise BadInput(
                "The model branches on the values of its input, so it is no one graph. Use torch.where."
            )
        if not isinstance(result, Tensor | tuple | list):
            return result
        step = {
            "op": f"{op}.{func._overloadname}",
            "args": self.argument(args),
            "kwargs": {key: self.argument(each) for key, each in (kwargs or {}).items()},
        }
        results = [result] if isinstance(result, Tensor) else result
        names = [f"{len(self.program.steps)}.{place}" for place in range(len(results))]
        self._values |= {id(each): (name, each) for name, each in zip(names, results, strict=True)}
        self._from_pixels.update(names if is_live else ())
        self.program.steps.append(step | {"out": names[0] if isinstance(result, Tensor) else names})
        return result

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._values:
                return {"value": self._values[id(value)][0]}
            return self.program.keep(
                *self._weights.setdefault(id(value), (f"constant_{len(self._weights)}", value))
            )
        if isinstance(value, tuple | list):
            return list(map(self.argument, value))
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        return value


def _merged(two: Any, three: Any) -> Any:
    """What was recorded for two images and for three, as one thing for any number."""
    if type(two) is type(three) is int and two != three:
        return {"batch": [three - two, 3 * two - 2 * three]}
    if type(two) is type(three) is list and len(two) == len(three):
        return list(map(_merged, two, three))
    if type(two) is type(three) is dict and two.keys() == three.keys():
        return {key: _merged(two[key], three[key]) for key in two}
    if repr(two) != repr(three):
        raise BadInput("The model takes other steps for another batch size. Make it treat every batch alike.")
    return two
