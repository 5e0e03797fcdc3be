"""Small helps for reading and editing ONNX graphs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper


class Chain:
    """Operators in a row. Their constants go into the graph, and the caller places the `nodes`."""

    def __init__(self, graph: GraphProto, source: str, prefix: str) -> None:
        self._graph, self._prefix, self.value = graph, prefix, source
        self.nodes: list[NodeProto] = []

    def then(self, kind: str, constant: NDArray[Any] | None = None, **attributes: Any) -> None:
        inputs, self.value = [self.value], f"{self._prefix}/{kind}"
        if constant is not None:
            inputs.append(f"{self.value}/constant")
            self._graph.initializer.append(numpy_helper.from_array(constant, inputs[-1]))
        self.nodes.append(helper.make_node(kind, inputs, [self.value], self.value, **attributes))

    def end_as(self, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [self.value], [name], f"{self._prefix}/end"))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def shapes_in(graph: GraphProto) -> dict[str, tuple[int, ...]]:
    """Of its float tensors, once shapes are inferred. An axis that varies, as the batch does, is 0."""
    return {
        info.name: tuple(dim.dim_value for dim in info.type.tensor_type.shape.dim)
        for info in (*graph.input, *graph.value_info, *graph.output)
        if info.type.tensor_type.elem_type == TensorProto.FLOAT
    }


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for tensor in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for inner in _subgraphs(node):
            rename(inner, names)


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def names_read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and those of the nodes in its subgraphs."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from names_read_by(inner)


def scopes_of(node: NodeProto) -> list[str]:
    """The PyTorch modules that it was traced in, from the outermost, where the file tells them."""
    listed = next((each.value for each in node.metadata_props if "name_scopes" in each.key), "")
    return re.findall(r"'(.*?)'", listed)[:-1]  # the last is the node's own name


def modules_of(node: NodeProto) -> set[str]:
    """Every name that it answers to: its own, its scopes', and its weights' modules with their parents."""
    paths = [name.rpartition(".")[0].split(".") for name in node.input] + [
        each.split(".") for each in scopes_of(node)
    ]
    within = {".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}
    return (within | {node.name or node.output[0]}) - {""}
