"""Questions about an ONNX graph's nodes."""

import re
from collections.abc import Iterator

from onnx import NodeProto


def names_read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and those of the nodes in its subgraphs."""
    yield from filter(None, node.input)
    for graph in (graph for each in node.attribute for graph in (each.g, *each.graphs)):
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
