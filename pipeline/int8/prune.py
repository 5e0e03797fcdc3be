"""Removes dead channels. Weight decay leaves some with almost zero weights, and they still cost time."""

import math

import numpy as np
import onnx
from numpy.typing import NDArray

from pipeline.int8.assemble import LayerWeights, assemble
from pipeline.int8.channels import ChannelGroup, channel_groups
from pipeline.int8.graph import Graph

_DEAD_THRESHOLD = 1e-6  # of the mean channel's energy: in amplitude, a tenth of the quantization noise
_CHANNEL_MULTIPLE = 8  # kernels work on blocks of channels


def prune_dead_channels(model: onnx.ModelProto) -> Graph:
    """Return the model's graph without its dead channels.

    Only the weights decide, since a channel that is inactive on some images may be active on others.
    """
    graph = Graph(model)
    weights = {layer: LayerWeights(layer.weight, layer.bias) for layer in graph.layers}
    has_pruned = False
    for group in channel_groups(graph):
        kept = _channels_to_keep(graph, group) if _can_prune(group) else None
        if kept is None:
            continue
        has_pruned = True
        for layer in group.consumers:
            weights[layer] = LayerWeights(weights[layer].weight[:, kept], weights[layer].bias)
        for layer in group.producers:
            weights[layer] = LayerWeights(weights[layer].weight[kept], weights[layer].bias[kept])
    if not has_pruned:
        return graph
    return Graph(assemble(graph, weights, quant_params={}, equalized=[], integer_biases=False))


def _can_prune(group: ChannelGroup) -> bool:
    """Return whether only ungrouped convolutions produce and consume the group's tensors."""
    if not group.is_closed or group.norms or not group.consumers:
        return False
    layers = [*group.producers, *group.consumers]
    return all(layer.node.op_type == "Conv" and layer.groups == 1 for layer in layers)


def _channels_to_keep(graph: Graph, group: ChannelGroup) -> NDArray[np.intp] | None:
    """Return the indices of the channels to keep, or None to keep them all."""
    produced_energy = np.zeros(len(group.producers[0].weight))
    for layer in group.producers:
        bias = np.maximum(layer.bias, 0) if graph.only_consumer(layer.output, "Relu") else layer.bias
        produced_energy += np.square(layer.weight, dtype=np.float64).sum(axis=(1, 2, 3)) + np.square(bias)
    energies = [produced_energy * layer.input_energy() for layer in group.consumers]
    importance = np.max([energy / max(energy.mean(), 1e-300) for energy in energies], axis=0)
    alive = max(int((importance > _DEAD_THRESHOLD).sum()), 1)
    count = math.ceil(alive / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE
    if count >= len(importance):
        return None
    return np.sort(np.argsort(-importance, kind="stable")[:count])
