"""Small ONNX classifiers as other tools write them, and as the quantizer's tests need them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.onnx_io.graphs import Chain
from pipeline.onnx_io.ort_session import open_session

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


def chain(shape, *steps):
    """Build a sequential model. A step is an operator, its constants and its attributes."""
    nodes = []
    constants = []
    value = "images"
    for number, (op_type, arrays, attributes) in enumerate(steps):
        names = [f"step{number}.{role}" for role in ("weight", "bias")[: len(arrays)]]
        constants += [
            numpy_helper.from_array(np.float32(a), name) for a, name in zip(arrays, names, strict=True)
        ]
        output = "logits" if number == len(steps) - 1 else f"value{number}"
        nodes.append(helper.make_node(op_type, [value, *names], [output], **attributes))
        value = output
    source = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *shape])
    result = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "chain", [source], [result], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def run(model, images, simulate=False):
    return open_session(model.SerializeToString(), simulate=simulate).run(None, {"images": images})[0]


def correlated_images(count, shape, seed=0):
    """Return random images whose channels are correlated, as those of real images are."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(size=(count, 1, *shape[1:])) + 0.2 * rng.normal(size=(count, *shape)) + 1)
