"""Takes the last layer off one of pipe's ONNX models, and puts a new one on."""

import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.images.preprocessing import Floats
from pipeline.onnx_io import graphs
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT, OUTPUT

_HEAD_OPS = ("Gemm", "MatMul", "Conv")
# What may follow a head: views, pooling, and what turns logits into other scores and back.
_OPS_AFTER_HEAD = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "QuantizeLinear", "DequantizeLinear"),
    *("GlobalAveragePool", "AveragePool", "Softmax", "LogSoftmax", "Log", "Clip", "Max", "Pad"),
)


def find_head(model: onnx.ModelProto, output: str = OUTPUT) -> onnx.NodeProto | None:
    """Return the last layer, or None if the model ends in no linear layer or convolution."""
    producers = graphs.producers_in(model.graph)
    constants = graphs.constants_in(model.graph)
    node = producers.get(output)
    while node is not None and node.op_type not in _HEAD_OPS:
        variables = [name for name in node.input if name not in constants]
        is_bias = node.op_type == "Add" and len(variables) == 1
        if not (is_bias or node.op_type in _OPS_AFTER_HEAD):
            return None
        node = producers.get(variables[0])
    return None if node is None or node.input[0] in (INPUT, *constants) else node


def backbone_of(original: onnx.ModelProto, head: onnx.NodeProto | None) -> onnx.ModelProto:
    """Return a copy whose output is the head's input, as one vector of floats for each image."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    prefix = _unused_prefix(model, "features")
    graphs.rename(model.graph, {OUTPUT: f"{prefix}/old_output"})
    chain = features_chain(model.graph, head, f"{prefix}/old_output", prefix)
    chain.end_as(OUTPUT)
    model.graph.node.extend(chain.nodes)
    declare_output(model, width=None)
    return graphs.without_dead_nodes(model)


def features_chain(
    graph: onnx.GraphProto, head: onnx.NodeProto | None, logits: str, prefix: str
) -> graphs.Chain:
    """Return the nodes that turn the head's input, or with no head the logits, into vectors of floats."""
    chain = graphs.Chain(graph, head.input[0] if head else logits, prefix)
    if head and head.op_type == "Conv":
        chain.then("GlobalAveragePool")
    chain.then("Flatten")
    chain.then("Cast", to=TensorProto.FLOAT)
    return chain


def with_head(backbone: onnx.ModelProto, weight: Floats, bias: Floats) -> onnx.ModelProto:
    """Return a copy of a model from `backbone_of`, with this linear layer at its end."""
    model = onnx.ModelProto()
    model.CopyFrom(backbone)
    prefix = _unused_prefix(model, "new_head")
    features = model.graph.node.pop().input[0]  # the Identity that named them as the output
    names = [f"{prefix}.weight", f"{prefix}.bias"]
    model.graph.initializer.extend(map(numpy_helper.from_array, (weight, bias), names))
    model.graph.node.append(helper.make_node("Gemm", [features, *names], [OUTPUT], name=prefix, transB=1))
    declare_output(model, len(bias))
    return model


def declare_output(model: onnx.ModelProto, width: int | None) -> None:
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [BATCH_AXIS, width]))


def _unused_prefix(model: onnx.ModelProto, prefix: str) -> str:
    """The model may have been given a new head before."""
    while any(node.name.startswith(prefix) for node in model.graph.node):
        prefix += "_"
    return prefix
