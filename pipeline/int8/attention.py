"""Finds a transformer's attention, and rewrites its blocks in the form that runtimes fuse best."""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto, helper

from pipeline.int8.assemble import LayerWeights, assemble
from pipeline.int8.graph import LAYOUT_OPS, Graph, OnnxLayer
from pipeline.int8.observe import probe
from pipeline.onnx_io.graphs import without_dead_nodes

_SCORE_OPS = ("Mul", "Div", "Add")  # a scale, a position bias or a mask


def score_products(graph: Graph) -> list[NodeProto]:
    """Return each MatMul of queries and keys: a product of two activations that leads to a softmax."""
    products = [node for node in graph.nodes if node.op_type == "MatMul"]
    of_activations = [node for node in products if not any(name in graph.constants for name in node.input)]
    return [node for node in of_activations if _softmax_after(graph, node)]


def _softmax_after(graph: Graph, product: NodeProto) -> NodeProto | None:
    scores = graph.tensor_after(product.output[0], *_SCORE_OPS)
    return graph.only_consumer(scores, "Softmax")


def attention_operands(graph: Graph, layers: Collection[OnnxLayer]) -> list[str]:
    """Return the queries, keys, probabilities and values of each attention that `layers` feed."""
    operands = []
    for product in score_products(graph):
        softmax = _softmax_after(graph, product)
        value_product = graph.only_consumer(softmax.output[0], "MatMul") if softmax else None
        if value_product is None:
            continue
        names = [*product.input, *value_product.input]
        if all(last_layer_before(graph, name) in layers for name in names):
            operands += names
    return operands


def queries_and_keys(graph: Graph) -> dict[str, OnnxLayer]:
    """Map both inputs of each score product to the layer that computes it, if one does."""
    operands = [name for product in score_products(graph) for name in product.input]
    return {name: layer for name in operands if (layer := last_layer_before(graph, name))}


def last_layer_before(graph: Graph, tensor: str) -> OnnxLayer | None:
    node = graph.producers.get(tensor)
    while node is not None and graph.layer_of(node) is None:
        activations = [name for name in node.input if name not in graph.constants]
        node = graph.producers.get(activations[0]) if activations else None
    return graph.layer_of(node)


def streamline(graph: Graph) -> Graph:
    """Return an equivalent graph with fewer steps between its layers. One without attention is unchanged."""
    products = score_products(graph)
    if not products:
        return graph
    graph = _with_keys_transposed_once(graph, products)
    return _with_factors_folded(graph)


def _with_keys_transposed_once(graph: Graph, products: list[NodeProto]) -> Graph:
    """PyTorch's exporter swaps the keys' last two axes by reshaping twice, which no runtime can fuse."""
    candidates = []
    for product in products:
        keys = product.input[1]
        if scaling := _producers(graph, keys, "Mul"):
            keys = scaling[0].input[0]
        if steps := _producers(graph, keys, "Reshape", "Transpose", "Reshape"):
            candidates.append((steps[-1].input[0], keys))
    if not candidates:
        return graph

    # The shapes are computed at run time, so only a run shows what the steps do.
    images = np.random.default_rng(0).standard_normal((2, *graph.shapes[graph.input][1:]), np.float32)
    values = probe(graph, [name for pair in candidates for name in pair])(images)
    replacements = {}
    for source, keys in candidates:
        if np.array_equal(values[keys], values[source].swapaxes(-1, -2)):
            *leading, rows, columns = range(values[source].ndim)
            order = [*leading, columns, rows]
            replacements[keys] = helper.make_node("Transpose", [source], [keys], keys, perm=order)
    nodes = [replacements.get(node.output[0], node) for node in graph.nodes]
    return Graph(without_dead_nodes(graph.to_model(nodes, {})))


def _producers(graph: Graph, tensor: str, *op_types: str) -> list[NodeProto]:
    """Follow first inputs back from the tensor. Return the nodes if they have these types, or else none."""
    nodes = []
    for op_type in op_types:
        node = graph.producers.get(tensor)
        if node is None or node.op_type != op_type:
            return []
        nodes.append(node)
        tensor = node.input[0]
    return nodes


def _with_factors_folded(graph: Graph) -> Graph:
    """Move layer scales, and the scales of queries and keys, into the weights before them."""
    weights = {layer: LayerWeights(layer.weight, layer.bias) for layer in graph.layers}
    for layer in graph.layers:
        if layer.node.op_type != "MatMul":
            continue
        tensor = graph.tensor_after(layer.output, *LAYOUT_OPS)
        scaling = graph.only_consumer(tensor, "Mul")
        reader = scaling and graph.only_consumer(scaling.output[0], "Add", "MatMul")
        if scaling is None or reader is None or graph.layer_of(reader):
            continue
        factors = next((graph.constants[name] for name in scaling.input if name in graph.constants), None)
        shapes = [(), (1,), layer.bias.shape] if tensor == layer.output else [(), (1,)]
        if factors is None or factors.shape not in shapes:
            continue
        weights[layer] = LayerWeights(layer.weight * layer.along_outputs(factors), layer.bias * factors)
        reader.input[:] = [tensor if name == scaling.output[0] else name for name in reader.input]
    model = assemble(graph, weights, quant_params={}, equalized=[], integer_biases=False)
    return Graph(without_dead_nodes(model))
