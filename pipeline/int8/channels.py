"""Strands: tensors that share their channels, so that a channel can be rescaled in all of them at once."""

from dataclasses import dataclass, field

from onnx import NodeProto

from pipeline.int8.graph import Graph, Layer
from pipeline.onnx_io.graphs import attribute

# Each treats a channel alone, and commutes with a positive factor.
_TRANSPARENT = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity")


@dataclass
class ChannelGroup:
    """Tensors joined by ReLUs, pools and sums, with the nodes that write into them and read from them."""

    tensors: list[str] = field(default_factory=list)
    writers: list[Layer | NodeProto] = field(default_factory=list)
    """Layers and layer normalisations, whose parameters can take in a factor."""
    readers: list[Layer] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)
    """Its tensors that any other node writes."""
    exits: list[tuple[str, NodeProto]] = field(default_factory=list)
    """Its tensors that any other node reads, with that node."""

    @property
    def is_closed(self) -> bool:
        return not (self.entries or self.exits)


def channel_groups(graph: Graph) -> list[ChannelGroup]:
    """All but those that hold the graph's input or output."""
    members = {name: [name] for name in graph.shapes if graph.channels(name)}
    joining = {node.output[0] for node in graph.nodes if _joins(graph, node)}
    for output in filter(joining.__contains__, graph.makers):
        for name in filter(members.__contains__, graph.makers[output].input):
            if members[name] is not members[output]:
                merged = members[name] + members[output]
                members.update(dict.fromkeys(merged, merged))

    found = []
    for tensors in {id(each): each for each in members.values()}.values():
        if graph.input in tensors or graph.output in tensors:
            continue
        strand = ChannelGroup(tensors)
        for name in tensors:
            if name not in joining:
                _add_writer(graph, strand, name)
            for node in graph.readers[name]:
                layer = graph.layer_of(node)
                if layer and (node.op_type == "MatMul" or graph.channel_axis(name) == 1):
                    strand.readers.append(layer)
                elif node.output[0] not in joining and node.op_type != "Shape":
                    strand.exits.append((name, node))
        found.append(strand)
    return found


def _add_writer(graph: Graph, strand: ChannelGroup, name: str) -> None:
    node, axis, last = graph.makers[name], graph.channel_axis(name), len(graph.shapes[name]) - 1
    layer = graph.layer_of(node)
    if layer and node.op_type != "MatMul" and axis == 1:
        strand.writers.append(layer)
    elif (
        node.op_type == "LayerNormalization"
        and axis == last
        and attribute(node, "axis", -1) in (-1, last)
        and all(parameter in graph.constants for parameter in node.input[1:])
    ):
        strand.writers.append(node)
    else:
        strand.entries.append(name)


def _joins(graph: Graph, node: NodeProto) -> bool:
    source, output = next(iter(node.input), ""), node.output[0]
    tensors = [output, *(node.input if node.op_type == "Add" else [source])]
    if not all(graph.channels(name) == graph.channels(output) > 0 for name in tensors):
        return False
    if any(graph.channel_axis(name) != 1 for name in tensors):
        return False
    shape = graph.shapes[source]
    if node.op_type == "Add":
        return shape == graph.shapes[node.input[1]]
    if node.op_type in ("Reshape", "Flatten"):
        return len(graph.shapes[output]) == 2 and all(side == 1 for side in shape[2:])
    if node.op_type == "ReduceMean":
        axes = graph.constants.get(node.input[-1], attribute(node, "axes", [0]))
        return len(axes) > 0 and all(axis % len(shape) > 1 for axis in axes)
    return node.op_type in _TRANSPARENT
