"""Small ONNX classifiers as other tools write them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.onnx_io.graphs import Chain

SIDE = 8


def classifier(
    path,
    *,
    opset=13,
    batch="n",
    layout="NCHW",
    channels=3,
    element=TensorProto.FLOAT,
    names=("data", "out"),
    end=None,
    classes=3,
    flatten=None,
    **saving,
):
    """Save a model that predicts the brightest of blue, green and red, or a grey image's brightness."""
    random = np.random.default_rng(0)
    graph = helper.make_graph([], "foreign", [], [])
    chain = Chain(graph, names[0], "net")

    def then(kind, constant=None, **attributes):
        chain._prefix = f"net{len(chain.nodes)}"
        chain.then(kind, constant, **attributes)

    if element != TensorProto.FLOAT:
        then("Cast", to=TensorProto.FLOAT)
    if element == TensorProto.UINT8:
        then("Mul", np.float32([1 / 255]))
    if layout == "NHWC":
        then("Transpose", perm=[0, 3, 1, 2])
    kernel = np.eye(channels)[::-1, :, None, None] + random.normal(0, 0.05, (channels, channels, 2, 2))
    then("Conv", np.float32(kernel), auto_pad="SAME_UPPER")
    then("Relu")
    if flatten:
        for kind, constant, attributes in flatten:
            then(kind, constant, **attributes)
    else:
        then("Reshape", np.array([batch, -1] if isinstance(batch, int) else [-1, channels * SIDE**2]))
    head = np.repeat(np.eye(channels, classes), SIDE**2, axis=0) + random.normal(
        0, 0.1, (channels * SIDE**2, classes)
    )
    then("MatMul", np.float32(head / SIDE**2))
    for step in end or ():
        kind, constant, attributes = (step, None, {}) if isinstance(step, str) else step
        then(kind, constant, **attributes)
    chain.end_as(names[1])
    shape = [batch, channels, SIDE, SIDE] if layout == "NCHW" else [batch, SIDE, SIDE, channels]
    inputs = [helper.make_tensor_value_info(names[0], element, shape)]
    if opset < 9:  # when weights were listed as inputs too
        inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer]
    outputs = [helper.make_tensor_value_info(names[1], TensorProto.FLOAT, [batch, classes])]
    whole = helper.make_graph(chain.nodes, "foreign", inputs, outputs, graph.initializer)
    model = helper.make_model(
        whole, opset_imports=[helper.make_opsetid("", opset)], ir_version=3 if opset < 9 else 8
    )
    onnx.save(model, path, **saving)
    return str(path)
