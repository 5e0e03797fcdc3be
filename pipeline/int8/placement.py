"""Which tensors are rounded to bytes. Each runtime fuses a different pattern into its integer kernels."""

from collections.abc import Collection

from pipeline.int8.graph import Graph, Layer

_FUSED = ("Relu", "Clip")


def quantized_tensors(graph: Graph, layers: Collection[Layer], target: str) -> dict[str, str]:
    """Each tensor that is rounded when `layers` are int8, and the tensor whose grid it takes."""
    wanted = [layer.input for layer in layers]
    for layer in (layer for layer in layers if layer.node.op_type == "Conv"):
        # A transformer's sums are left alone: its residual stream has outliers that bytes cannot hold.
        total = graph.only_reader(layer.output, "Add")
        if total and not all(map(graph.channels, total.input)):
            total = None
        if target == "cpu":  # its convolutions and sums take bytes and give bytes
            wanted.append(_activated(graph, layer.output))
            wanted += [*total.input, _activated(graph, total.output[0])] if total else []
        elif total:  # TensorRT fuses the sum into the last convolution, whose output stays exact
            convolved = [name for name in total.input if graph.layer_of(graph.makers.get(name)) in layers]
            fused = max(convolved, key=lambda name: _depth(graph, name))
            wanted += [name for name in total.input if name != fused]

    grids: dict[str, str] = {}
    for name in wanted:
        if name == graph.output or not graph.channels(name):
            continue
        chain = [name]  # a max pool only picks among bytes, so it runs on them
        while (pool := graph.makers.get(chain[-1])) and pool.op_type == "MaxPool":
            chain.append(pool.input[0])
        grids.update(dict.fromkeys(chain, chain[-1]))
    return grids


def _activated(graph: Graph, tensor: str) -> str:
    activation = graph.only_reader(tensor, *_FUSED)
    return activation.output[0] if activation else tensor


def _depth(graph: Graph, tensor: str) -> int:
    """How many nodes lead to it since the paths last forked."""
    depth = 0
    while tensor in graph.makers and len(graph.readers[tensor]) == 1 and graph.makers[tensor].input:
        tensor, depth = graph.makers[tensor].input[0], depth + 1
    return depth
