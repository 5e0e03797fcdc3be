"""A model as a list of PyTorch's own operators, so that running it needs none of its author's code.

docs/formats.md gives the list's format. Whatever a file says, it can call nothing but tensor arithmetic.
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
_BARRED = re.compile(r"_|(from_file|save|set|resize|resize_as|warn|print)_?$")
_PRIVATE_BUT_PLAIN = (
    *("_to_copy", "_softmax", "_log_softmax", "_safe_softmax", "_adaptive_avg_pool2d", "_convolution"),
    *("_native_batch_norm_legit_no_training", "_fused_rms_norm", "_weight_norm"),
    *("__and__", "__or__", "__xor__", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
# A view cannot be taken of what has become channels-last.
_REPLACED = {
    "view.default": "reshape.default",
    "_unsafe_view.default": "reshape.default",
    "view_as.default": "reshape_as.default",
    "lift_fresh.default": "clone.default",
}
_CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


@dataclass
class Program:
    steps: list[dict[str, Any]] = field(default_factory=list)
    """Each has `op`, `args`, `kwargs` and `out`, which is a name or a list of names."""
    output: str = IMAGES
    state: State = field(default_factory=dict)

    def add(self, op: str, *args: Any) -> None:
        """Apply one more operator to the output."""
        out = f"added/{len(self.steps)}"
        self.steps.append({"op": op, "args": [{"value": self.output}, *args], "kwargs": {}, "out": out})
        self.output = out

    def keep(self, name: str, tensor: torch.Tensor) -> dict[str, str]:
        """Hold a weight, and return the argument that stands for it."""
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
        graph = fx.Graph()
        images = graph.placeholder(IMAGES)
        values: dict[str, Any] = {IMAGES: images}

        def node_for(argument: Any) -> Any:
            if not isinstance(argument, dict):
                return list(map(node_for, argument)) if isinstance(argument, list) else argument
            ((kind, content),) = argument.items()
            if kind == "value":
                return values[content]
            if kind == "weight" and content in self.state:
                return graph.get_attr(_checked(content, r"\w+(\.\w+)*"))
            if kind == "batch":
                size = graph.call_function(torch.ops.aten.sym_size.int, (images, 0))
                times, plus = map(int, content)
                size = size if times == 1 else graph.call_function(operator.mul, (size, times))
                return graph.call_function(operator.add, (size, plus)) if plus else size
            if kind == "device" or (kind, content) == (
                "dtype",
                "float32",
            ):  # wherever, and however wide, it runs
                return graph.call_function(getattr, (images, kind))
            if not isinstance(constant := vars(torch)[content], _CONSTANTS[kind]):
                raise KeyError(content)
            return constant

        for step in self.steps:
            keywords = {_checked(key, r"[a-z_]\w*"): node_for(each) for key, each in step["kwargs"].items()}
            result = graph.call_function(_operator(step["op"]), tuple(node_for(step["args"])), keywords)
            if isinstance(step["out"], str):
                values[step["out"]] = result
            else:
                values |= {
                    name: graph.call_function(operator.getitem, (result, at))
                    for at, name in enumerate(step["out"])
                }
        graph.output(values[self.output])
        return fx.GraphModule({key: tensor.detach() for key, tensor in self.state.items()}, graph).eval()


def _checked(name: str, pattern: str) -> str:
    """torch.fx writes names into Python source."""
    if not re.fullmatch(pattern, name, re.ASCII):
        raise ValueError(f"the name {name!r}")
    return name


def _operator(name: str) -> Any:
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
    packet, _, overload = _REPLACED.get(name, name).partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None) if packet.isidentifier() else None
    is_barred = _BARRED.match(packet) and packet not in _PRIVATE_BUT_PLAIN
    if is_barred or not isinstance(found, torch._ops.OpOverload):
        raise BadInput(
            f"The model uses the operator {name}, which pipe does not run. Export it to ONNX, and load that."
        )
    return found
