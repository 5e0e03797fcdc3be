"""Turns MobileViT's unfolding of a feature map into tokens, and the way back, into one gather of pixels.

Its transposes move two values at a time. ONNX Runtime does that to bytes slower on two threads than on one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from pipeline.int8.graph import LAYOUT_OPS, Graph
from pipeline.int8.observe import probe
from pipeline.onnx_io.contract import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from pipeline.onnx_io.graphs import attribute, without_dead_nodes

Order = NDArray[np.int64]

_BATCH = 2


def gather_patches(graph: Graph) -> Graph:
    """Return an equivalent graph, or this one if it has no such steps."""
    chains = _chains_with_two_transposes(graph)
    if not chains:
        return graph
    # The shapes are computed at run time, so only a run shows what the steps do.
    names = [name for chain in chains for node in chain for name in (node.input[0], node.output[0])]
    images = np.zeros((_BATCH, *graph.shapes[graph.input][1:]), np.float32)
    shapes = {name: values.shape for name, values in probe(graph, names)(images).items()}

    replacements = {}
    constants: dict[str, NDArray[Any]] = {}
    for chain in chains:
        steps = _as_gather(chain, shapes)
        if steps:
            replacements[chain[-1].output[0]] = _nodes_for(steps, chain, constants)
    if not replacements:
        return graph
    nodes = [new for node in graph.nodes for new in replacements.get(node.output[0], [node])]
    return Graph(without_dead_nodes(graph.to_model(nodes, constants)))


def _chains_with_two_transposes(graph: Graph) -> list[list[NodeProto]]:
    """Return the runs of reshapes and transposes that lead to or from a convolution."""
    chains = []
    followers: set[str] = set()
    for first in graph.nodes:
        if first.op_type not in LAYOUT_OPS or first.output[0] in followers:
            continue
        chain = [first, *graph.steps_after(first.output[0], *LAYOUT_OPS)]
        followers.update(node.output[0] for node in chain)
        neighbours = [graph.producers.get(first.input[0]), *graph.consumers[chain[-1].output[0]]]
        is_beside_convolution = any(node and node.op_type == "Conv" for node in neighbours)
        transposes = sum(node.op_type == "Transpose" for node in chain)
        if is_beside_convolution and transposes >= 2 and first.input[0] in graph.shapes:
            chains.append(chain)
    return chains


def _as_gather(chain: list[NodeProto], shapes: dict[str, tuple[int, ...]]) -> list[tuple[str, Any]] | None:
    """Return operators, each with its argument, that do the same. None unless it only reorders pixels."""
    shape = shapes[chain[0].input[0]]
    before = np.arange(np.prod(shape)).reshape(shape)
    after = before
    for node in chain:
        is_reshape = node.op_type == "Reshape"
        after = (
            after.reshape(shapes[node.output[0]]) if is_reshape else after.transpose(attribute(node, "perm"))
        )

    if (before.ndim, after.ndim) == (4, 3):
        order = _order_of_pixels(before.transpose(TO_CHANNELS_LAST), after)
        start = [("Transpose", TO_CHANNELS_LAST)]
        end = [("Reshape", [-1, *after.shape[1:]])]
    elif (before.ndim, after.ndim) == (3, 4):
        channels_last = after.transpose(TO_CHANNELS_LAST)
        order = _order_of_pixels(before, channels_last)
        start = []
        end = [("Reshape", [-1, *channels_last.shape[1:]]), ("Transpose", TO_CHANNELS_FIRST)]
    else:
        return None
    if order is None:
        return None
    channels = before.size // (_BATCH * len(order))
    return [*start, ("Reshape", [-1, len(order), channels]), ("Gather", order), *end]


def _order_of_pixels(before: Order, after: Order) -> Order | None:
    """Both number the same values, with channels last. Return where each pixel of an image came from."""
    channels = before.shape[-1]
    if after.shape[-1] != channels or len(before) % _BATCH or len(after) % _BATCH:
        return None
    before = before.reshape(_BATCH, -1, channels)
    after = after.reshape(_BATCH, -1, channels)
    position_of = {first_value: position for position, first_value in enumerate(before[0, :, 0])}
    order = np.array([position_of.get(first_value, 0) for first_value in after[0, :, 0]], np.int64)
    return order if np.array_equal(before[:, order], after) else None


def _nodes_for(
    steps: list[tuple[str, Any]], chain: list[NodeProto], constants: dict[str, NDArray[Any]]
) -> list[NodeProto]:
    """Return nodes from the chain's input to its output, and add what they read to `constants`."""
    tensor = chain[0].input[0]
    result = chain[-1].output[0]
    nodes = []
    for number, (op_type, argument) in enumerate(steps, start=1):
        output = result if number == len(steps) else f"{result}/step{number}"
        if op_type == "Transpose":
            nodes.append(helper.make_node(op_type, [tensor], [output], output, perm=argument))
        else:
            constants[f"{output}/argument"] = np.array(argument, np.int64)
            attributes: dict[str, Any] = {"axis": 1} if op_type == "Gather" else {}
            nodes.append(
                helper.make_node(op_type, [tensor, f"{output}/argument"], [output], output, **attributes)
            )
        tensor = output
    return nodes
