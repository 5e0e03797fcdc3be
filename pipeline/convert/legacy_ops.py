"""Replaces the operators of older converters that engines do not run, or that do not return a tensor."""

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from pipeline.onnx_io.graphs import Chain, attribute


def replace_legacy_ops(model: onnx.ModelProto) -> None:
    """Write ImageScaler as arithmetic, and let each ZipMap pass its scores on as they are."""
    graph = model.graph
    if not any(node.op_type in ("ImageScaler", "ZipMap") for node in graph.node):
        return
    nodes = []
    for node in graph.node:
        if node.op_type == "ImageScaler":
            nodes += _scaler_as_arithmetic(graph, node)
        elif node.op_type == "ZipMap":
            nodes.append(helper.make_node("Identity", node.input, node.output))
        else:
            nodes.append(node)
    outputs = [_as_tensor(info) for info in graph.output]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, outputs, graph.initializer))


def _scaler_as_arithmetic(graph: GraphProto, scaler: NodeProto) -> list[NodeProto]:
    chain = Chain(graph, scaler.input[0], scaler.output[0])
    chain.then("Mul", np.array(attribute(scaler, "scale", 1), np.float32))
    chain.then("Add", np.array(attribute(scaler, "bias") or [0], np.float32).reshape(-1, 1, 1))
    chain.end_as(scaler.output[0])
    return chain.nodes


def _as_tensor(output: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    holds_maps = output.type.HasField("map_type") or output.type.sequence_type.elem_type.HasField("map_type")
    return helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None) if holds_maps else output
