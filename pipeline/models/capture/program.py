"""A model as a list of PyTorch's own operators, so that running it needs none of its author's code.

docs/formats.md describes the format. Whatever a file holds, it can call only tensor operators.
"""

import json
import operator
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from pipeline.errors import BadInput
from pipeline.models.state_dicts import State

IMAGES = "images"
_ARITHMETIC = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "truediv")
}
_BLOCKED_OPS = re.compile(r"_|(from_file|save|set|resize|resize_as|warn|print)_?$")
_ALLOWED_PRIVATE_OPS = (
    *("_to_copy", "_softmax", "_log_softmax", "_safe_softmax", "_adaptive_avg_pool2d", "_convolution"),
    *("_native_batch_norm_legit_no_training", "_fused_rms_norm", "_weight_norm"),
    *("__and__", "__or__", "__xor__", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
# `view` fails on a tensor that has become channels-last.
_REPLACEMENTS = {
    "view.default": "reshape.default",
    "_unsafe_view.default": "reshape.default",
    "view_as.default": "reshape_as.default",
    "lift_fresh.default": "clone.default",
}
_CONSTANT_TYPES = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


@dataclass
class Program:
    steps: list[dict[str, Any]] = field(default_factory=list)
    """Each has `op`, `args`, `kwargs` and `out`, which is a name or a list of names."""
    output: str = IMAGES
    state: State = field(default_factory=dict)

    def add(self, op: str, *args: Any) -> None:
        """Append an operator that takes the current output as its first argument."""
        out = f"added/{len(self.steps)}"
        self.steps.append({"op": op, "args": [{"value": self.output}, *args], "kwargs": {}, "out": out})
        self.output = out

    def add_weight(self, name: str, tensor: torch.Tensor) -> dict[str, str]:
        """Store a weight, and return the argument that refers to it."""
        key = re.sub(r"[^A-Za-z0-9_.]", "_", name)
        self.state[key] = tensor.detach()
        return {"weight": key}

    def to_text(self) -> str:
        return json.dumps({"steps": self.steps, "output": self.output}, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str, state: State) -> "Program":
        document = json.loads(text)
        return cls(document["steps"], document["output"], state)

    def module(self) -> nn.Module:
        """Build a runnable module, in eval mode."""
        builder = _FxBuilder(self.state)
        for step in self.steps:
            builder.add_step(step)
        builder.graph.output(builder.values[self.output])
        state = {key: tensor.detach() for key, tensor in self.state.items()}
        return fx.GraphModule(state, builder.graph).eval()


class _FxBuilder:
    def __init__(self, state: State) -> None:
        self.graph = fx.Graph()
        self._images = self.graph.placeholder(IMAGES)
        self._state = state
        self.values: dict[str, fx.Node] = {IMAGES: self._images}

    def add_step(self, step: dict[str, Any]) -> None:
        kwargs = {_safe_name(key, r"[a-z_]\w*"): self._decode(value) for key, value in step["kwargs"].items()}
        function = _resolve_operator(step["op"])
        result = self.graph.call_function(function, tuple(self._decode(step["args"])), kwargs)
        if isinstance(step["out"], str):
            self.values[step["out"]] = result
        else:
            for index, name in enumerate(step["out"]):
                self.values[name] = self.graph.call_function(operator.getitem, (result, index))

    def _decode(self, argument: Any) -> Any:
        """Return the fx node or the constant that an argument stands for."""
        if isinstance(argument, list):
            return [self._decode(item) for item in argument]
        if not isinstance(argument, dict):
            return argument
        ((kind, content),) = argument.items()
        if kind == "value":
            return self.values[content]
        if kind == "weight" and content in self._state:
            return self.graph.get_attr(_safe_name(content, r"\w+(\.\w+)*"))
        if kind == "batch":
            slope, offset = map(int, content)
            return self._from_batch_size(slope, offset)
        # These follow the input, so that the model runs on any device and in any precision.
        if kind == "device" or (kind == "dtype" and content == "float32"):
            return self.graph.call_function(getattr, (self._images, kind))
        constant = vars(torch)[content]
        if not isinstance(constant, _CONSTANT_TYPES[kind]):
            raise KeyError(content)
        return constant

    def _from_batch_size(self, slope: int, offset: int) -> fx.Node:
        size = self.graph.call_function(torch.ops.aten.sym_size.int, (self._images, 0))
        if slope != 1:
            size = self.graph.call_function(operator.mul, (size, slope))
        if offset:
            size = self.graph.call_function(operator.add, (size, offset))
        return size


def _safe_name(name: str, pattern: str) -> str:
    """Return the name if it matches the pattern. torch.fx writes names into Python source, and runs that."""
    if not re.fullmatch(pattern, name, re.ASCII):
        raise ValueError(f"the name {name!r}")
    return name


def _resolve_operator(name: str) -> Any:
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
    packet_name, _, overload_name = _REPLACEMENTS.get(name, name).partition(".")
    packet = getattr(torch.ops.aten, packet_name, None) if packet_name.isidentifier() else None
    overload = getattr(packet, overload_name, None)
    is_blocked = _BLOCKED_OPS.match(packet_name) is not None and packet_name not in _ALLOWED_PRIVATE_OPS
    if is_blocked or not isinstance(overload, torch._ops.OpOverload):
        raise BadInput(
            f"The model uses the operator {name}, which pipe does not run. Export it to ONNX, and load that."
        )
    return overload
