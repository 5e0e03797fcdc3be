"""Gives an ONNX model the first steps that let it take pictures as they come from the decoder."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.images.preprocessing import Preprocess
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT
from pipeline.onnx_io.graphs import Chain, rename


def take_bytes(model: onnx.ModelProto, preprocess: Preprocess) -> None:
    """Change its input to RGB bytes in NHWC order, a quarter of the size of what it took."""
    mean, std = (values.reshape(1, 3, 1, 1) for values in preprocess.in_grey_levels())
    graph = model.graph
    steps = Chain(graph, INPUT, "normalise")
    steps.then("Cast", to=TensorProto.FLOAT)  # first, since TensorRT transposes no bytes
    steps.then("Transpose", perm=[0, 3, 1, 2])
    if preprocess.channel_order == "bgr":
        steps.then("Gather", np.array([2, 1, 0]), axis=1)
    steps.then("Sub", mean)
    steps.then("Mul", 1 / std)
    rename(graph, {INPUT: steps.value})
    for node in reversed(steps.nodes):
        graph.node.insert(0, node)
    shape: list[str | int] = [BATCH_AXIS, *preprocess.size, 3]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape))
