"""Chooses what is quantized. Each runtime fuses a different pattern into its kernels.

For TensorRT the rules are those of NVIDIA's ModelOpt: docs/precision.md lists the differences.
"""

import math
from collections.abc import Collection

from onnx import NodeProto

from pipeline.int8.attention import attention_operands, last_layer_before, queries_and_keys, score_products
from pipeline.int8.graph import LAYOUT_OPS, Graph, OnnxLayer

# The targets: int8 for a CPU, int8 for TensorRT, and fp8 for TensorRT.
CPU = "cpu"
TENSORRT = "tensorrt"
FP8 = "fp8"

_FUSED_ACTIVATIONS = ("Relu", "Clip")
_AVERAGE_POOLS = ("AveragePool", "GlobalAveragePool")
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Identity")
_MIN_CHANNELS = 16
_CHANNEL_MULTIPLE = 8
_MAX_FP8_KERNEL = 32  # positions, so 5 x 5 and not 7 x 7


def quantizable_layers(graph: Graph, target: str) -> list[OnnxLayer]:
    """Return the layers for which the target has a quantized kernel that is worth using."""
    if target == CPU:
        return graph.layers
    layers = [layer for layer in graph.layers if _suits_tensor_cores(graph, layer, target)]
    # TensorRT runs any layer in int8, if slowly, and a file with none would be int8 in name only.
    return graph.layers if target == TENSORRT and not layers else layers


def quantized_tensors(graph: Graph, layers: Collection[OnnxLayer], target: str) -> dict[str, str]:
    """Map each tensor that is quantized along with `layers` to the tensor whose scale it uses."""
    tensors = [layer.input for layer in layers]
    tensors += _around_convolutions(graph, layers, target)
    if target == CPU:
        tensors += [tensor for tensor, layer in queries_and_keys(graph).items() if layer in layers]
        tensors += _through_gates(graph, tensors)
    elif target == TENSORRT:
        tensors += _gated_and_pooled(graph, layers)
    else:
        tensors += attention_operands(graph, layers)

    scale_sources: dict[str, str] = {}
    for tensor in tensors:
        if _is_logits(graph, tensor) or not graph.channels(tensor):
            continue
        chain = [tensor]  # a max pool only selects values, so its input and output share a scale
        while target != FP8 and (pool := graph.producers.get(chain[-1])) and pool.op_type == "MaxPool":
            chain.append(pool.input[0])
        scale_sources.update(dict.fromkeys(chain, chain[-1]))
    if target == CPU:
        scale_sources |= {
            piece: scale_sources[whole] for piece, whole in split_pieces(graph, scale_sources).items()
        }
    return scale_sources


def concatenated(graph: Graph, quantized: Collection[str]) -> list[list[str]]:
    """Return each quantized Concat's output with its quantized inputs. With one scale, it needs no kernel."""
    concats = [node for node in graph.nodes if node.op_type == "Concat" and node.output[0] in quantized]
    return [[name for name in (*node.input, *node.output) if name in quantized] for node in concats]


def _is_logits(graph: Graph, tensor: str) -> bool:
    return bool(graph.tensor_after(tensor, *_RESHAPES) == graph.output)


def _suits_tensor_cores(graph: Graph, layer: OnnxLayer, target: str) -> bool:
    if layer.node.op_type != "Conv":  # with one row for each image, it is a matrix-vector product
        return len(graph.shapes[layer.input]) > 2
    outputs, inputs, *kernel = map(int, layer.weight.shape)
    if target == FP8:
        return min(outputs, inputs) > _MIN_CHANNELS and math.prod(kernel) <= _MAX_FP8_KERNEL
    if min(outputs, inputs) >= _MIN_CHANNELS:
        return True
    if layer.groups > 1:
        return outputs % _CHANNEL_MULTIPLE == 0 and min(kernel) >= 3
    is_aligned = outputs % _CHANNEL_MULTIPLE == 0 or inputs % _CHANNEL_MULTIPLE == 0
    has_wide_side = max(outputs, inputs) >= _MIN_CHANNELS
    return is_aligned and len(set(kernel)) == 1 and (has_wide_side or layer.input == graph.input)


def _around_convolutions(graph: Graph, layers: Collection[OnnxLayer], target: str) -> list[str]:
    """Return the outputs of convolutions and the operands of residual sums that the target wants."""
    tensors = []
    for layer in layers:
        # A transformer's sums stay in float: its residual stream has outliers that int8 cannot hold.
        if layer.node.op_type != "Conv" or _embeds_patches(graph, layer):
            continue
        add = _residual_add(graph, layer)
        if target == CPU:  # its convolutions and sums have int8 inputs and outputs
            tensors.append(_after_activation(graph, layer.output))
            if add:
                tensors += [*add.input, _after_activation(graph, add.output[0])]
        elif add:  # TensorRT fuses the sum into the last convolution, whose output stays in float
            conv_outputs = [name for name in add.input if graph.layer_of(graph.producers.get(name)) in layers]
            fused = max(conv_outputs, key=lambda name: _branch_length(graph, name))
            tensors += [name for name in add.input if name != fused]
    return tensors


def _through_gates(graph: Graph, quantized: Collection[str]) -> list[str]:
    """Return the tensors that keep SiLUs and squeeze-and-excitation in int8, between two convolutions."""
    known = set(quantized)
    tensors: list[str] = []
    for node in graph.nodes:
        if len(graph.shapes.get(node.output[0], ())) != 4 or not set(node.input) & known:
            continue
        is_gate = node.op_type == "Sigmoid" and graph.only_consumer(node.output[0], "Mul") is not None
        is_gated = (
            node.op_type == "Mul" and set(node.input) <= known and not set(node.input).isdisjoint(tensors)
        )
        is_squeeze = _is_global_pool(graph, node) and node.input[0] in tensors
        if is_gate or is_gated or is_squeeze:
            tensors.append(node.output[0])
            known.add(node.output[0])
    return tensors


def quantized_pools(graph: Graph, quantized: Collection[str]) -> list[str]:
    """Return the outputs of the global pools that lie between two quantized tensors, as a gate's does."""
    pools = (node for node in graph.nodes if _is_global_pool(graph, node))
    return [pool.output[0] for pool in pools if pool.input[0] in quantized and pool.output[0] in quantized]


def _is_global_pool(graph: Graph, node: NodeProto) -> bool:
    if node.op_type not in ("ReduceMean", "GlobalAveragePool"):
        return False
    shape = graph.shapes.get(node.input[0], ())
    return len(shape) == 4 and tuple(graph.shapes.get(node.output[0], ())) == (*shape[:2], 1, 1)


def split_pieces(graph: Graph, quantized: Collection[str]) -> dict[str, str]:
    """Map the pieces of a quantized tensor to it, where all go straight into quantized concatenations."""
    pieces: dict[str, str] = {}
    for node in graph.nodes:
        if node.op_type == "Split" and node.input[0] in quantized:
            concats = [graph.only_consumer(name, "Concat") for name in node.output]
            if all(concat and concat.output[0] in quantized for concat in concats):
                pieces |= dict.fromkeys(node.output, node.input[0])
    return pieces


def inside_gates(graph: Graph, layers: Collection[OnnxLayer]) -> list[str]:
    """Return the tensors of SiLUs and gates that a CPU's file quantizes though no layer or sum reads them."""
    gated = _through_gates(
        graph, [*(layer.input for layer in layers), *_around_convolutions(graph, layers, CPU)]
    )
    sigmoid_inputs = [
        graph.producers[name].input[0] for name in gated if graph.producers[name].op_type == "Sigmoid"
    ]

    def is_needed(tensor: str) -> bool:
        return any(graph.layer_of(node) or node.op_type == "Add" for node in graph.consumers[tensor])

    return [tensor for tensor in (*sigmoid_inputs, *gated) if not is_needed(tensor)]


def _gated_and_pooled(graph: Graph, layers: Collection[OnnxLayer]) -> list[str]:
    """Return the inputs of squeeze-and-excitation products and average pools that follow one of `layers`.

    The convolution before them then writes int8, which is half the memory traffic of fp16.
    """
    tensors = []
    for node in graph.nodes:
        if node.op_type not in _AVERAGE_POOLS and not _is_gate(graph, node):
            continue
        if all(last_layer_before(graph, name) in layers for name in node.input):
            tensors += node.input
    return tensors


def _is_gate(graph: Graph, node: NodeProto) -> bool:
    """Whether it multiplies a feature map by one activation for each channel."""
    shapes = [graph.shapes.get(name, ()) for name in node.input]
    if node.op_type != "Mul" or any(len(shape) != 4 for shape in shapes):
        return False
    return [shape[2:] for shape in shapes].count((1, 1)) == 1


def _embeds_patches(graph: Graph, layer: OnnxLayer) -> bool:
    """Whether the convolution starts a transformer's residual stream.

    With a dynamic batch, OpenVINO 2026.5 also gives wrong results if this output is quantized.
    """
    makes_tokens = graph.only_consumer(layer.output, *LAYOUT_OPS) is not None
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
