"""Brings a foreign ONNX graph to the plain form that the quantiser and the fp16 converter read."""

import tempfile
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper, inliner, version_converter

from pipeline.onnx_io import ort_session
from pipeline.onnx_io.contract import OPSET
from pipeline.onnx_io.graphs import attribute, names_read_by, shapes_in

_MOVES = ("Transpose", "Identity", "Reshape", "Unsqueeze")


def at_current_opset(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy. One that onnx cannot convert keeps its opset, and may still run."""
    model = inliner.inline_local_functions(original)
    if min(each.version for each in model.opset_import if each.domain in ("", "ai.onnx")) < OPSET:
        with suppress(RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
            return version_converter.convert_version(model, OPSET)
    return model


def is_only_cast(graph: onnx.GraphProto, tensor: str) -> bool:
    """Whether all that reads it casts it first, so that it may as well be floats. TensorRT needs that."""
    readers = [node for node in graph.node if tensor in names_read_by(node)]
    return all(
        node.op_type == "Cast" or (node.op_type in _MOVES and is_only_cast(graph, node.output[0]))
        for node in readers
    )


def folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants worked out, batch norms and biases in their layers, and needless transposes gone."""
    needed, nodes = {model.graph.output[0].name}, []
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(names_read_by(node))
            nodes.append(node)
    graph = helper.make_graph(
        nodes[::-1], model.graph.name, model.graph.input, model.graph.output, model.graph.initializer
    )
    with tempfile.TemporaryDirectory() as folder:
        live = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        ort_session.save_folded(live.SerializeToString(), path := Path(folder, "folded.onnx"))
        result = onnx.load(path)
    imports = [
        each
        for each in result.opset_import
        if each.domain in {"", *(theirs.domain for theirs in model.opset_import)}
    ]
    del result.opset_import[:], result.graph.value_info[:]
    result.opset_import.extend(imports)
    return result


def with_plain_padding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each convolution's `auto_pad` spelt out, where the size is known."""
    shapes = shapes_in(onnx.shape_inference.infer_shapes(model).graph)
    weights = {each.name: tuple(each.dims) for each in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "Conv"):
        mode, sides = attribute(node, "auto_pad", b"NOTSET").decode(), shapes.get(node.input[0], ())[2:]
        kernel = attribute(node, "kernel_shape") or weights.get(node.input[1], ())[2:]
        if mode == "NOTSET" or not (sides and all(sides) and kernel):
            continue
        strides, dilations = (attribute(node, name, [1] * len(sides)) for name in ("strides", "dilations"))
        totals = [
            0
            if mode == "VALID"
            else max((-(-side // stride) - 1) * stride + (width - 1) * dilation + 1 - side, 0)
            for side, stride, width, dilation in zip(sides, strides, kernel, dilations, strict=True)
        ]
        before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        kept = [each for each in node.attribute if each.name not in ("auto_pad", "pads")]
        del node.attribute[:]
        node.attribute.extend(
            [
                *kept,
                helper.make_attribute("pads", before + [t - b for t, b in zip(totals, before, strict=True)]),
            ]
        )
    return model
