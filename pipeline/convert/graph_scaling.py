"""Finds the arithmetic with which an ONNX graph scales its own input, and so the pixels that it expects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, numpy_helper

from pipeline.onnx_io.graphs import constants_in, producers_in

# These move or round pixels, and keep their scale.
_NEUTRAL_OPS = (
    *("Transpose", "Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"),
    *("Resize", "Upsample", "Pad", "Slice", "Gather", "QuantizeLinear", "DequantizeLinear"),
)
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_MIN_MEAN_OF_BYTES = 10


def expected_pixel_range(model: onnx.ModelProto) -> int | None:
    """Return 255 or 1 if the graph begins by scaling or normalizing plain pixels of that range."""
    # The steps are linear, so what they make of 0 and of 1 describes them.
    zero: NDArray[Any] = np.zeros(1)
    one: NDArray[Any] = np.ones(1)
    for node, source in _first_nodes(model.graph):
        if node.op_type in _NEUTRAL_OPS:
            continue
        if node.op_type == "BatchNormalization":  # its running mean is that of the training pixels
            mean = _constant(model, node.input[3])
            saw_bytes = mean is not None and np.all(one - zero == 1) and mean.min() >= _MIN_MEAN_OF_BYTES
            return 255 if saw_bytes else None
        operands = [None if name == source else _constant(model, name) for name in node.input]
        if node.op_type not in _ARITHMETIC or sum(operand is None for operand in operands) != 1:
            return None
        if node.op_type == "Div" and operands[1] is None:
            return None
        try:
            zero = _ARITHMETIC[node.op_type](*(zero if value is None else value for value in operands))
            one = _ARITHMETIC[node.op_type](*(one if value is None else value for value in operands))
        except ValueError:  # the constants are for different layouts
            return None
        if pixel_range := _range_suited_to(scale=one - zero, offset=zero):
            return pixel_range
    return None


def first_reshape(model: onnx.ModelProto) -> list[int]:
    """Return the constant shape that the graph first gives to its input, or an empty list."""
    for node, _ in _first_nodes(model.graph):
        if node.op_type == "Reshape":
            shape = _constant(model, node.input[1])
            return [] if shape is None else shape.tolist()
        if node.op_type not in (*_NEUTRAL_OPS, *_ARITHMETIC):
            break
    return []


def _range_suited_to(scale: NDArray[Any], offset: NDArray[Any]) -> int | None:
    if not np.all(scale > 0):
        return None
    mean = -offset / scale  # the pixel that becomes zero
    if not mean.any():
        if _are_within(1 / scale, 127, 257):
            return 255
        return 1 if _are_within(scale, 254, 257) else None
    # A mean image may be black at its edges, so its average counts.
    if _are_within(mean.mean(), _MIN_MEAN_OF_BYTES, 255):
        return 255
    # A scale under 1 converts between two normalizations, as in torchvision's Inception.
    return 1 if _are_within(mean.mean(), 0.05, 0.95) and np.all(scale > 0.99) else None


def _are_within(values: NDArray[Any], low: float, high: float) -> bool:
    return bool(np.all((low <= values) & (values <= high)))


def _first_nodes(graph: GraphProto) -> Iterator[tuple[NodeProto, str]]:
    """Yield each node from the input on, with the tensor that it reads, until the graph branches."""
    tensor = graph.input[0].name
    for _ in graph.node:  # a bound, in case a damaged graph has a cycle
        readers = [node for node in graph.node if tensor in node.input and node.op_type != "Shape"]
        if len(readers) != 1:
            return
        yield readers[0], tensor
        tensor = readers[0].output[0]


def _constant(model: onnx.ModelProto, name: str) -> NDArray[Any] | None:
    """Return the tensor's value if it does not depend on the input. It may be computed, as a std often is."""
    constants = constants_in(model.graph)
    producers = producers_in(model.graph)
    opsets = {opset.domain: opset.version for opset in model.opset_import}

    def evaluate(tensor: str) -> NDArray[Any]:
        if tensor in constants:
            return numpy_helper.to_array(constants[tensor])
        from onnx.reference import ReferenceEvaluator

        node = producers[tensor]
        inputs = {source: evaluate(source) for source in node.input if source}
        (value,) = ReferenceEvaluator(node, opsets=opsets).run([tensor], inputs)
        return np.asarray(value)

    try:
        return evaluate(name)
    except Exception:  # it reached the input, or an operator that onnx cannot run
        return None
