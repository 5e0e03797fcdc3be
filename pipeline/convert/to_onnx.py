"""Exports a PyTorch module to ONNX, with a dynamic batch size."""

import onnx
import torch
from torch import nn

from pipeline.errors import PipeError, summarize
from pipeline.images.preprocessing import Preprocess
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT, OPSET, OUTPUT


def to_onnx(model: nn.Module, preprocess: Preprocess) -> onnx.ModelProto:
    try:
        program = torch.onnx.export(
            model.eval(),
            (torch.zeros(2, *preprocess.shape),),  # an example of one image would fix the batch size
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: BATCH_AXIS},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = summarize(error.__cause__ or error)
        raise PipeError(f"PyTorch cannot export this model ({cause}). --debug shows where.") from error
    assert program is not None
    exported: onnx.ModelProto = program.model_proto
    for node in exported.graph.node:  # stack traces would leak the paths of the exporting machine
        kept = [entry for entry in node.metadata_props if not entry.key.endswith("stack_trace")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    return exported
