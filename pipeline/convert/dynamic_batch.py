"""Frees an ONNX graph from the batch size that it was exported with."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.convert import simplify
from pipeline.onnx_io.contract import INPUT, OUTPUT
from pipeline.onnx_io.graphs import Chain, attribute, rename

_LOOP = "each_image"


def attempts(model: onnx.ModelProto, fixed: int | None) -> Iterator[onnx.ModelProto]:
    """Graphs that may take any batch, the best first. The caller checks each against the original."""
    with suppress(Exception):  # ONNX Runtime's exceptions share no base class
        yield simplify.folded(model)
    with suppress(Exception):
        yield simplify.folded(_with_free_shapes(model, fixed or 1))
    with suppress(Exception):
        yield _looped(model, fixed or 1)


def is_looped(model: onnx.ModelProto) -> bool:
    return any(node.name == _LOOP for node in model.graph.node)


def _with_free_shapes(original: onnx.ModelProto, fixed: int) -> onnx.ModelProto:
    """Guesses that a constant's leading size is the batch size, wherever the two are equal."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    with suppress(Exception):  # exporters often work a constant shape out in several steps
        from onnxscript import optimizer

        optimizer.fold_constants(model, onnx_shape_inference=False, should_fold=lambda _: True)
    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    constants |= {
        node.output[0]: value
        for node in graph.node
        if node.op_type == "Constant" and (value := attribute(node, "value"))
    }
    nodes = []
    for number, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[0] not in constants and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            if len(shape) and -1 not in shape[1:]:
                shape[0] = -1
            elif len(shape) and shape[0] == fixed:
                shape[0] = 0  # which keeps the input's own
                del node.attribute[:]
            node.input[1] = f"free/{number}"
            graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
        elif node.op_type == "Concat" and attribute(node, "axis"):  # as of a class token
            for place, name in enumerate(node.input):
                if name in constants and (token := numpy_helper.to_array(constants[name])).shape[0] == fixed:
                    chain = Chain(graph, INPUT, f"free/{number}.{place}")
                    chain.then("Shape")
                    chain.then("Gather", np.zeros(token.ndim, np.int64))
                    chain.then("Min", np.array([np.iinfo(np.int32).max, *[1] * (token.ndim - 1)]))
                    node.input[place] = f"{chain.value}/token"
                    graph.initializer.append(numpy_helper.from_array(token[:1], f"{chain.value}/one"))
                    nodes += [
                        *chain.nodes,
                        helper.make_node("Expand", [f"{chain.value}/one", chain.value], [node.input[place]]),
                    ]
        nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


def _looped(original: onnx.ModelProto, fixed: int) -> onnx.ModelProto:
    """Each image in turn fills a whole batch of the size that the graph insists on."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph, ends = model.graph, (original.graph.input, original.graph.output)
    shape = [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim[1:]]
    rename(graph, {INPUT: "loop/images", OUTPUT: "loop/logits"})
    head, tail = Chain(graph, "loop/image", "loop/in"), Chain(graph, "loop/logits", "loop/out")
    head.then("Expand", np.array([fixed, *shape]))
    head.end_as("loop/images")
    tail.then("Gather", np.array(0))
    one, answer = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, each)
        for name, each in (("loop/image", shape), (tail.value, None))
    )
    body = helper.make_graph([*head.nodes, *graph.node, *tail.nodes], _LOOP, [one], [answer])
    scan = helper.make_node("Scan", [INPUT], [OUTPUT], _LOOP, body=body, num_scan_inputs=1)
    graph.CopyFrom(helper.make_graph([scan], graph.name, *ends, graph.initializer))
    return model
