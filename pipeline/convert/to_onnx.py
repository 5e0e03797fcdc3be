"""PyTorch to ONNX, in fp32 or fp16. Input and output are float32 either way."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from pipeline.convert.contract import BATCH_AXIS, INPUT, OPSET, OUTPUT
from pipeline.errors import BadInput, PipeError, near_matches, summarise
from pipeline.preprocess import Preprocess


class _HalfInside(nn.Module):
    """Halving the model gives a valid graph, where the converters that work on ONNX files do not."""

    def __init__(self, model: nn.Module, keep_float: Sequence[str]) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        kept = modules_named(self.model, keep_float)
        for module in self.model.modules():
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            dtype = torch.float32 if module in kept else torch.float16
            for tensor in filter(torch.is_floating_point, tensors):
                tensor.data = tensor.data.to(dtype)
            # What has no weights of its own takes its input as it comes, so a large value stays in fp32.
            if kept and tensors and module is not self.model:
                module.register_forward_pre_hook(partial(_cast, dtype))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images.half())
        return logits.float()


def _cast(dtype: torch.dtype, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)


def modules_named(model: nn.Module, names: Sequence[str]) -> set[nn.Module]:
    """With all the modules inside them."""
    known = dict(model.named_modules())
    for name in (name for name in names if name not in known):
        raise BadInput(
            f"The model has no module '{name}' to keep in float.{near_matches(name, known)} "
            "`pipe summary` lists its layers."
        )
    return {inner for name in names for inner in known[name].modules()}


def to_onnx(
    model: nn.Module, preprocess: Preprocess, precision: str, keep_float: Sequence[str] = ()
) -> onnx.ModelProto:
    try:
        program = torch.onnx.export(
            (_HalfInside(model, keep_float) if precision == "fp16" else model).eval(),
            (torch.zeros(2, *preprocess.shape),),  # an example of one image would fix the batch size
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: BATCH_AXIS},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = summarise(error.__cause__ or error)
        raise PipeError(f"PyTorch cannot export this model ({cause}). --debug shows where.") from error
    assert program is not None
    exported: onnx.ModelProto = program.model_proto
    for node in exported.graph.node:  # stack traces give away the paths of the exporting machine
        kept = [entry for entry in node.metadata_props if not entry.key.endswith("stack_trace")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    return exported
