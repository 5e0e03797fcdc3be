"""Moves normalization into an ONNX model, so that it takes images as the decoder produces them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.images.preprocessing import Preprocess
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT, TO_CHANNELS_FIRST
from pipeline.onnx_io.graphs import Chain, rename


def add_uint8_input(model: onnx.ModelProto, preprocess: Preprocess) -> None:
    """Change the model's input, in place, to uint8 RGB in NHWC order: a quarter of the size of float32."""
    mean, std = (values.reshape(1, 3, 1, 1) for values in preprocess.mean_std_255())
    graph = model.graph
    steps = Chain(graph, INPUT, "normalise")
    steps.then("Cast", to=TensorProto.FLOAT)  # first, since TensorRT cannot transpose uint8
    steps.then("Transpose", perm=TO_CHANNELS_FIRST)
    if preprocess.channel_order == "bgr":
        steps.then("Gather", np.array([2, 1, 0]), axis=1)
    steps.then("Sub", mean)
    steps.then("Mul", 1 / std)
    rename(graph, {INPUT: steps.output})
    for node in reversed(steps.nodes):
        graph.node.insert(0, node)
    shape: list[str | int] = [BATCH_AXIS, *preprocess.size, 3]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape))
