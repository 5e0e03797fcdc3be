"""Simplifies an imported ONNX graph to the form that the quantizer and the fp16 converter expect."""

import math
import tempfile
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper, inliner, version_converter

from pipeline.onnx_io import ort_session
from pipeline.onnx_io.contract import OPSET
from pipeline.onnx_io.graphs import attribute, names_read_by, shapes_in, without_dead_nodes

_LAYOUT_OPS = ("Transpose", "Identity", "Reshape", "Unsqueeze")


def upgrade_opset(original: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy at pipe's opset. One that onnx cannot convert keeps its opset, and may still run."""
    model = inliner.inline_local_functions(original)
    version = min(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    if version < OPSET:
        with suppress(RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
            return version_converter.convert_version(model, OPSET)
    return model


def is_cast_before_use(graph: onnx.GraphProto, tensor: str) -> bool:
    """Return whether every use of the tensor casts it first. It can then be a float, as TensorRT needs."""
    consumers = [node for node in graph.node if tensor in names_read_by(node)]
    return all(
        node.op_type == "Cast" or (node.op_type in _LAYOUT_OPS and is_cast_before_use(graph, node.output[0]))
        for node in consumers
    )


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants, fuse batch norms and biases into their layers, and remove redundant transposes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "folded.onnx")
        ort_session.save_folded(without_dead_nodes(model).SerializeToString(), path)
        folded = onnx.load(path)
    domains = {"", *(opset.domain for opset in model.opset_import)}  # ONNX Runtime adds all that it knows
    opsets = [opset for opset in folded.opset_import if opset.domain in domains]
    del folded.opset_import[:]
    folded.opset_import.extend(opsets)
    del folded.graph.value_info[:]
    return folded


def make_padding_explicit(model: onnx.ModelProto) -> None:
    """Replace each convolution's `auto_pad` with `pads`, where the size of its input is known."""
    shapes = shapes_in(onnx.shape_inference.infer_shapes(model).graph)
    weight_shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type != "Conv":
            continue
        mode = attribute(node, "auto_pad", b"NOTSET").decode()
        sizes = shapes.get(node.input[0], ())[2:]
        kernel = attribute(node, "kernel_shape") or weight_shapes.get(node.input[1], ())[2:]
        if mode == "NOTSET" or not (sizes and all(sizes) and kernel):
            continue
        strides = attribute(node, "strides", [1] * len(sizes))
        dilations = attribute(node, "dilations", [1] * len(sizes))
        pads = [_padding(mode, *axis) for axis in zip(sizes, kernel, strides, dilations, strict=True)]
        starts, ends = zip(*pads, strict=True)
        other_attributes = [attr for attr in node.attribute if attr.name not in ("auto_pad", "pads")]
        del node.attribute[:]
        node.attribute.extend([*other_attributes, helper.make_attribute("pads", [*starts, *ends])])


def _padding(mode: str, size: int, kernel: int, stride: int, dilation: int) -> tuple[int, int]:
    """Return the padding at the start and at the end of one axis."""
    if mode == "VALID":
        return 0, 0
    output_size = math.ceil(size / stride)
    total = max((output_size - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
    start = (total + 1) // 2 if mode == "SAME_LOWER" else total // 2
    return start, total - start
