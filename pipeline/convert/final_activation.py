"""Finds the softmax or sigmoid that ends an imported ONNX graph, so that pipe can take the logits instead."""

from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

from pipeline.models.capture import probing
from pipeline.onnx_io.graphs import constants_in, producers_in

_RESHAPE_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_INDEXING_OPS = ("Gather", "Slice")
_ROUNDING_OPS = ("Cast", "QuantizeLinear", "DequantizeLinear")
_DEFAULT_QUANTIZATION_STEP = 1 / 255


class FinalActivation(NamedTuple):
    node: NodeProto
    is_sigmoid: bool
    following_nodes: list[NodeProto]
    quantization_step: float
    """The step to which its probabilities are rounded, or 0."""

    def bypass(self) -> list[NodeProto]:
        """Return nodes that compute the logits, reshaped and indexed as the probabilities were."""
        if self.node.op_type.startswith("QLinear"):
            nodes = [helper.make_node("DequantizeLinear", self.node.input[:3], ["undone/0"], name="undone/0")]
        else:
            nodes = [helper.make_node("Identity", self.node.input[:1], ["undone/0"], name="undone/0")]
        for node in self.following_nodes:
            if node.op_type in _ROUNDING_OPS:
                continue
            name = f"undone/{len(nodes)}"
            copy = helper.make_node(node.op_type, [nodes[-1].output[0], *node.input[1:]], [name], name=name)
            copy.attribute.extend(node.attribute)
            nodes.append(copy)
        return nodes


def find_final_activation(graph: GraphProto, output: str, scores: NDArray[Any]) -> FinalActivation | None:
    """Look back from `output`, whose values are `scores`, past the nodes that reshape, index or round."""
    node, following_nodes = _last_computing_node(graph, output)
    if node is None or node.op_type.removeprefix("QLinear") not in ("Softmax", "Sigmoid"):
        return None

    is_sigmoid = node.op_type.endswith("Sigmoid")
    step = _quantization_step(graph, following_nodes)
    # Quantized probabilities need not sum to 1, and those of a thousand classes may all be 0.
    is_indexed = any(later.op_type in _INDEXING_OPS for later in following_nodes)
    has_every_class = probing.are_probabilities(scores) or (step != 0 and not is_indexed)
    return FinalActivation(node, is_sigmoid, following_nodes, step) if is_sigmoid or has_every_class else None


def last_op_type(graph: GraphProto, output: str) -> str:
    """Return the operator that computes the values of `output`."""
    node, _ = _last_computing_node(graph, output)
    return node.op_type if node else ""


def _last_computing_node(graph: GraphProto, output: str) -> tuple[NodeProto | None, list[NodeProto]]:
    """Return that node, and those after it, which only reshape, index or round."""
    producers = producers_in(graph)
    following_nodes: list[NodeProto] = []
    node = producers.get(output)
    while node and node.op_type in (*_RESHAPE_OPS, *_INDEXING_OPS, *_ROUNDING_OPS):
        following_nodes.insert(0, node)
        node = producers.get(node.input[0])
    return node, following_nodes


def _quantization_step(graph: GraphProto, nodes: list[NodeProto]) -> float:
    """Return the sum of the scales of the DequantizeLinear nodes among these."""
    constants = constants_in(graph)
    scales = [constants.get(node.input[1]) for node in nodes if node.op_type == "DequantizeLinear"]
    return sum(
        float(numpy_helper.to_array(scale).max()) if scale else _DEFAULT_QUANTIZATION_STEP for scale in scales
    )
