"""Rewrites a file that was made for TensorRT so that any CPU computes what a GPU would.

ONNX Runtime's CPU provider has no bf16 kernels, and widens fp16 between operators, which hides overflow.
"""

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from pipeline.onnx_io.graphs import attribute

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# Their results are not rounded: those of DequantizeLinear exist only on paper once it is fused.
_EXACT_OPS = ("DequantizeLinear", "Reshape", "Transpose", "Concat", "Slice", "Gather", "Relu", "MaxPool")


def with_rounding_simulated(model: ModelProto) -> ModelProto:
    """Return a graph that computes in fp32, and rounds each result that the model has in fp16 or bf16."""
    if not any(tensor.data_type in _HALF_TYPES for tensor in model.graph.initializer):
        return model
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    del graph.value_info[:]
    for tensor in graph.initializer:
        _widen(tensor)

    nodes = []
    for node in graph.node:
        nodes.append(node)
        _widen_attributes(node)
        for index, name in enumerate(node.output):
            if types.get(name) in _HALF_TYPES and node.op_type not in _EXACT_OPS:
                node.output[index] = f"{name}/exact"
                nodes.append(helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=types[name]))
                nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


def _widen(tensor: TensorProto) -> None:
    if tensor.data_type in _HALF_TYPES:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _widen_attributes(node: NodeProto) -> None:
    casts_to_half = node.op_type == "Cast" and attribute(node, "to") in _HALF_TYPES
    for attr in node.attribute:
        if casts_to_half and attr.name == "to":
            attr.i = TensorProto.FLOAT
        elif attr.HasField("t"):
            _widen(attr.t)
