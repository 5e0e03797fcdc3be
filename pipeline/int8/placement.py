"""Chooses which activations are quantized. Each runtime fuses a different pattern into its int8 kernels."""

from collections.abc import Collection

from onnx import NodeProto

from pipeline.int8.attention import queries_and_keys, score_products
from pipeline.int8.graph import Graph, OnnxLayer

_FUSED_ACTIVATIONS = ("Relu", "Clip")


def quantized_tensors(graph: Graph, layers: Collection[OnnxLayer], target: str) -> dict[str, str]:
    """Map each tensor that is quantized when `layers` are int8 to the tensor whose scale it uses."""
    tensors = [layer.input for layer in layers]
    if target == "cpu":
        tensors += [tensor for tensor, layer in queries_and_keys(graph).items() if layer in layers]
    for layer in layers:
        # A transformer's sums stay in float: its residual stream has outliers that int8 cannot hold.
        if layer.node.op_type != "Conv" or _embeds_patches(graph, layer):
            continue
        add = _residual_add(graph, layer)
        if target == "cpu":  # its convolutions and sums have int8 inputs and outputs
            tensors.append(_after_activation(graph, layer.output))
            if add:
                tensors += [*add.input, _after_activation(graph, add.output[0])]
        elif add:  # TensorRT fuses the sum into the last convolution, whose output stays in float
            conv_outputs = [name for name in add.input if graph.layer_of(graph.producers.get(name)) in layers]
            fused = max(conv_outputs, key=lambda name: _branch_length(graph, name))
            tensors += [name for name in add.input if name != fused]

    scale_sources: dict[str, str] = {}
    for tensor in tensors:
        if tensor == graph.output or not graph.channels(tensor):
            continue
        chain = [tensor]  # a max pool only selects values, so its input and output share a scale
        while (pool := graph.producers.get(chain[-1])) and pool.op_type == "MaxPool":
            chain.append(pool.input[0])
        scale_sources.update(dict.fromkeys(chain, chain[-1]))
    return scale_sources


def _embeds_patches(graph: Graph, layer: OnnxLayer) -> bool:
    """Whether the convolution starts a transformer's residual stream.

    With a dynamic batch, OpenVINO 2026.5 also gives wrong results if this output is quantized.
    """
    makes_tokens = graph.only_consumer(layer.output, "Reshape", "Transpose") is not None
    return makes_tokens and layer.input == graph.input and bool(score_products(graph))


def _residual_add(graph: Graph, layer: OnnxLayer) -> NodeProto | None:
    """Return the node that adds the layer's output to another activation, if that is its only use."""
    add = graph.only_consumer(layer.output, "Add")
    return add if add and all(graph.channels(name) for name in add.input) else None


def _after_activation(graph: Graph, tensor: str) -> str:
    activation = graph.only_consumer(tensor, *_FUSED_ACTIVATIONS)
    return activation.output[0] if activation else tensor


def _branch_length(graph: Graph, tensor: str) -> int:
    """Count the nodes between the graph's last fork and this tensor."""
    length = 0
    while tensor in graph.producers and len(graph.consumers[tensor]) == 1 and graph.producers[tensor].input:
        tensor = graph.producers[tensor].input[0]
        length += 1
    return length
