"""Gives a dynamic batch size to an ONNX graph that was exported with a fixed one."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from pipeline.convert import simplify
from pipeline.onnx_io.contract import INPUT, OUTPUT
from pipeline.onnx_io.graphs import Chain, attribute, constants_in, rename, without_dead_nodes

_LOOP_NAME = "each_image"


def candidates(model: onnx.ModelProto, fixed_batch: int | None) -> Iterator[onnx.ModelProto]:
    """Yield models that may take any batch size, the best first. The caller must check their outputs."""
    if not quantizes_by_batch(model):
        with suppress(Exception):  # ONNX Runtime's exceptions share no base class
            yield simplify.fold_constants(model)
        with suppress(Exception):
            yield simplify.fold_constants(_with_dynamic_shapes(model, fixed_batch or 1))
    with suppress(Exception):
        yield _with_loop(without_dead_nodes(model), fixed_batch or 1)


def quantizes_by_batch(model: onnx.ModelProto) -> bool:
    """Return whether it takes its int8 scales from the whole batch, as dynamic quantization does."""
    return any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)


def is_looped(model: onnx.ModelProto) -> bool:
    """Return whether the model is the last resort, which runs one image at a time."""
    return any(node.name == _LOOP_NAME for node in model.graph.node)


def _with_dynamic_shapes(original: onnx.ModelProto, fixed_batch: int) -> onnx.ModelProto:
    """Return a copy in which constants no longer hold the batch size, guessing where they did."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    with suppress(Exception):  # exporters often compute a constant shape in several steps
        from onnxscript import optimizer

        optimizer.fold_constants(model, onnx_shape_inference=False, should_fold=lambda _: True)
    graph = model.graph
    constants = constants_in(graph)
    nodes = []
    for node_index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[0] not in constants and node.input[1] in constants:
            _make_reshape_dynamic(graph, node, constants[node.input[1]], fixed_batch, f"free/{node_index}")
        elif node.op_type == "Concat" and attribute(node, "axis"):  # a class token, for example
            for input_index, name in enumerate(node.input):
                if name in constants and constants[name].dims[0] == fixed_batch:
                    expansion = _expand_to_batch(graph, constants[name], f"free/{node_index}.{input_index}")
                    node.input[input_index] = expansion[-1].output[0]
                    nodes += expansion
        nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


def _make_reshape_dynamic(
    graph: GraphProto, node: NodeProto, old_shape: TensorProto, fixed_batch: int, name: str
) -> None:
    shape = numpy_helper.to_array(old_shape).copy()
    if len(shape) and -1 not in shape[1:]:
        shape[0] = -1
    elif len(shape) and shape[0] == fixed_batch:
        shape[0] = 0  # copies the input's size, provided that `allowzero` is not set
        del node.attribute[:]
    node.input[1] = name
    graph.initializer.append(numpy_helper.from_array(shape, name))


def _expand_to_batch(graph: GraphProto, constant: TensorProto, prefix: str) -> list[NodeProto]:
    """Return nodes that repeat the constant's first row for each image in the batch."""
    token = numpy_helper.to_array(constant)
    shape = Chain(graph, INPUT, prefix)  # computes [batch, 1, ..., 1]
    shape.then("Shape")
    shape.then("Gather", np.zeros(token.ndim, np.int64))
    shape.then("Min", np.array([np.iinfo(np.int32).max, *[1] * (token.ndim - 1)]))
    first_row = f"{shape.output}/one"
    graph.initializer.append(numpy_helper.from_array(token[:1], first_row))
    return [*shape.nodes, helper.make_node("Expand", [first_row, shape.output], [f"{shape.output}/token"])]


def _with_loop(original: onnx.ModelProto, fixed_batch: int) -> onnx.ModelProto:
    """Return a copy that loops over the images, and repeats each to fill a batch of the fixed size."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    image_shape = [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim[1:]]
    rename(graph, {INPUT: "loop/images", OUTPUT: "loop/logits"})

    head = Chain(graph, "loop/image", "loop/in")
    head.then("Expand", np.array([fixed_batch, *image_shape]))
    head.end_as("loop/images")
    tail = Chain(graph, "loop/logits", "loop/out")
    tail.then("Gather", np.array(0))
    body = helper.make_graph(
        [*head.nodes, *graph.node, *tail.nodes],
        _LOOP_NAME,
        inputs=[helper.make_tensor_value_info("loop/image", TensorProto.FLOAT, image_shape)],
        outputs=[helper.make_tensor_value_info(tail.output, TensorProto.FLOAT, None)],
    )
    scan = helper.make_node("Scan", [INPUT], [OUTPUT], name=_LOOP_NAME, body=body, num_scan_inputs=1)
    graph.CopyFrom(
        helper.make_graph([scan], graph.name, original.graph.input, original.graph.output, graph.initializer)
    )
    return model
