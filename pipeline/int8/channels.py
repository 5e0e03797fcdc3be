"""Finds the tensors that share their channels, so that a channel can be rescaled or pruned in all at once."""

from dataclasses import dataclass, field

from onnx import NodeProto

from pipeline.int8.graph import Graph, OnnxLayer
from pipeline.onnx_io.graphs import attribute

# Each of these works on every channel separately, and commutes with a positive factor.
_CHANNELWISE_OPS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity")


@dataclass
class ChannelGroup:
    """Tensors joined by ReLUs, pools and sums, with the nodes that produce and consume them."""

    tensors: list[str] = field(default_factory=list)
    producers: list[OnnxLayer] = field(default_factory=list)
    norms: list[NodeProto] = field(default_factory=list)
    """The LayerNormalizations that produce its tensors. Like layers, they can absorb a factor."""
    consumers: list[OnnxLayer] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)
    """Its tensors that any other node produces."""
    exits: list[tuple[str, NodeProto]] = field(default_factory=list)
    """Its tensors that any other node consumes, each with that node."""

    @property
    def is_closed(self) -> bool:
        """Whether its channels can be rescaled by changing weights alone, with no extra node."""
        return not (self.entries or self.exits)


def channel_groups(graph: Graph) -> list[ChannelGroup]:
    """Return the channel groups, except those that hold the graph's input or output."""
    passed_through = {node.output[0] for node in graph.nodes if _preserves_channels(graph, node)}
    groups = []
    for tensors in _connected_tensors(graph, passed_through):
        if graph.input in tensors or graph.output in tensors:
            continue
        group = ChannelGroup(tensors)
        for tensor in tensors:
            if tensor not in passed_through:
                _add_producer(graph, group, tensor)
            for node in graph.consumers[tensor]:
                layer = graph.layer_of(node)
                if layer and (node.op_type == "MatMul" or graph.channel_axis(tensor) == 1):
                    group.consumers.append(layer)
                elif node.output[0] not in passed_through and node.op_type != "Shape":
                    group.exits.append((tensor, node))
        groups.append(group)
    return groups


def _connected_tensors(graph: Graph, passed_through: set[str]) -> list[list[str]]:
    """Partition the tensors, keeping each one in `passed_through` together with its node's inputs."""
    component_of = {name: [name] for name in graph.shapes if graph.channels(name)}
    for output, node in graph.producers.items():
        if output not in passed_through:
            continue
        for name in node.input:
            if name in component_of and component_of[name] is not component_of[output]:
                merged = component_of[name] + component_of[output]
                component_of.update(dict.fromkeys(merged, merged))
    return list({id(component): component for component in component_of.values()}.values())


def _add_producer(graph: Graph, group: ChannelGroup, tensor: str) -> None:
    node = graph.producers[tensor]
    layer = graph.layer_of(node)
    axis = graph.channel_axis(tensor)
    last_axis = len(graph.shapes[tensor]) - 1
    if layer and node.op_type != "MatMul" and axis == 1:
        group.producers.append(layer)
    elif (
        node.op_type == "LayerNormalization"
        and axis == last_axis
        and attribute(node, "axis", -1) in (-1, last_axis)
        and all(parameter in graph.constants for parameter in node.input[1:])
    ):
        group.norms.append(node)
    else:
        group.entries.append(tensor)


def _preserves_channels(graph: Graph, node: NodeProto) -> bool:
    """Return whether scaling a channel of the node's inputs scales just that channel of its output."""
    source = node.input[0] if node.input else ""
    output = node.output[0]
    tensors = [output, *node.input] if node.op_type == "Add" else [output, source]
    if not all(graph.channels(name) == graph.channels(output) > 0 for name in tensors):
        return False
    if any(graph.channel_axis(name) != 1 for name in tensors):
        return False
    shape = graph.shapes[source]
    if node.op_type == "Add":
        return shape == graph.shapes[node.input[1]]
    if node.op_type in ("Reshape", "Flatten"):
        return len(graph.shapes[output]) == 2 and all(size == 1 for size in shape[2:])
    if node.op_type == "ReduceMean":
        axes = graph.constants.get(node.input[-1], attribute(node, "axes", [0]))
        return len(axes) > 0 and all(axis % len(shape) > 1 for axis in axes)
    return node.op_type in _CHANNELWISE_OPS
