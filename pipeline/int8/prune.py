"""Drops dead channels: weight decay leaves some with next to no weights, and they still take time."""

import numpy as np
import onnx
from numpy.typing import NDArray

from pipeline.int8.assemble import Parameters, assemble
from pipeline.int8.channels import ChannelGroup, channel_groups
from pipeline.int8.graph import Graph, Layer

_DEAD = 1e-6  # of a mean channel's energy: a tenth of the noise of rounding, in amplitude
_MULTIPLE = 8  # kernels work on blocks of channels


def pruned(model: onnx.ModelProto) -> Graph:
    """It goes by the weights alone, since a channel that is quiet on some images may not be on others."""
    graph = Graph(model)
    parameters = {layer: Parameters(layer.weight, layer.bias) for layer in graph.layers}
    cuts = [
        (strand, kept) for strand in channel_groups(graph) if (kept := _living(graph, strand)) is not None
    ]
    for strand, kept in cuts:
        for layer in strand.readers:
            parameters[layer] = Parameters(parameters[layer].weight[:, kept], parameters[layer].bias)
        for writer in (each for each in strand.writers if isinstance(each, Layer)):
            parameters[writer] = Parameters(parameters[writer].weight[kept], parameters[writer].bias[kept])
    return Graph(assemble(graph, parameters, {}, [], integer_biases=False)) if cuts else graph


def _living(graph: Graph, strand: ChannelGroup) -> NDArray[np.intp] | None:
    """The channels to keep, or None for all."""
    writers = [each for each in strand.writers if isinstance(each, Layer)]
    layers = [*writers, *strand.readers]
    is_plain = all(layer.node.op_type == "Conv" and layer.groups == 1 for layer in layers)
    if not (strand.is_closed and is_plain and strand.readers and len(writers) == len(strand.writers)):
        return None
    written = np.zeros(len(writers[0].weight))
    for layer in writers:
        bias = np.maximum(layer.bias, 0) if graph.only_reader(layer.output, "Relu") else layer.bias
        written += np.square(layer.weight, dtype=np.float64).sum(axis=(1, 2, 3)) + np.square(bias)
    through = [written * layer.input_energy() for layer in strand.readers]
    share = np.max([each / max(each.mean(), 1e-300) for each in through], axis=0)
    count = -(-max(int((share > _DEAD).sum()), 1) // _MULTIPLE) * _MULTIPLE
    return np.sort(np.argsort(-share, kind="stable")[:count]) if count < len(share) else None
