"""Finds what an imported ONNX graph's weights are stored in, and so what it can still be converted to."""

from typing import NamedTuple

from onnx import GraphProto, TensorProto

from pipeline.onnx_io.graphs import constants_in, nodes_in

_LAYER_OPS = ("Conv", "Gemm", "MatMul")
_TO_GRAYSCALE = "input/Conv"  # pipe put this in front, so it is no layer of the model


class StoredPrecision(NamedTuple):
    name: str
    has_plain_layers: bool
    """Whether it has convolutions or matrix products outside any loop, where converters look for them."""


def stored_precision(graph: GraphProto) -> StoredPrecision:
    has_plain_layers = any(node.op_type in _LAYER_OPS for node in graph.node if node.name != _TO_GRAYSCALE)
    if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in nodes_in(graph)):
        return StoredPrecision("int8", has_plain_layers)
    weights = [tensor for tensor in constants_in(graph).values() if len(tensor.dims) > 1]
    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in weights)
    return StoredPrecision("fp16" if is_half else "fp32", has_plain_layers)
