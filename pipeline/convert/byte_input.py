"""Gives an ONNX model the first steps that let it take pictures as they come from the decoder."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.convert.contract import BATCH_AXIS, INPUT
from pipeline.preprocess import Preprocess


def take_bytes(model: onnx.ModelProto, preprocess: Preprocess) -> None:
    """Change its input to RGB bytes in NHWC order, a quarter of the size of what it took."""
    mean, std = (values.reshape(1, 3, 1, 1) for values in preprocess.in_grey_levels())
    steps: list[tuple[str, np.ndarray | None, dict[str, object]]] = [
        ("Cast", None, {"to": TensorProto.FLOAT}),  # first, since TensorRT transposes no bytes
        ("Transpose", None, {"perm": [0, 3, 1, 2]}),
        *[("Gather", np.array([2, 1, 0]), {"axis": 1})] * (preprocess.channel_order == "bgr"),  # type: ignore[list-item]
        ("Sub", mean, {}),
        ("Mul", 1 / std, {}),
    ]
    graph, value, nodes = model.graph, INPUT, []
    for kind, constant, attributes in steps:
        inputs, value = [value], f"normalise/{kind}"
        if constant is not None:
            inputs.append(f"{value}/constant")
            graph.initializer.append(numpy_helper.from_array(constant, inputs[-1]))
        nodes.append(helper.make_node(kind, inputs, [value], name=value, **attributes))  # type: ignore[arg-type]
    for node in graph.node:
        node.input[:] = [value if name == INPUT else name for name in node.input]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    shape: list[str | int] = [BATCH_AXIS, *preprocess.size, 3]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape))
