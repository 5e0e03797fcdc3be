"""Turns the original's input into a cheaper model's, so that both take the same tensors."""

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.images.preprocessing import Preprocess
from pipeline.onnx_io import graphs
from pipeline.onnx_io.contract import INPUT

_SWAP_RED_AND_BLUE = [2, 1, 0]


class InputAdapter(nn.Module):
    """Only ONNX Runtime resizes with antialiasing, so this averages whole blocks, and then interpolates."""

    scale: Tensor
    shift: Tensor

    def __init__(self, given: Preprocess, wanted: Preprocess) -> None:
        super().__init__()
        self._given_size = given.size
        self._size = wanted.size
        sides = list(zip(given.size, wanted.size, strict=True))
        self._block = [max(given_side // side, 1) for given_side, side in sides]
        self._interpolates = any(
            given_side // block != side for (given_side, side), block in zip(sides, self._block, strict=True)
        )
        self._swaps_channels = given.channel_order != wanted.channel_order

        given_mean, given_std = given.mean_std_255()
        if self._swaps_channels:
            given_mean = given_mean[::-1]
            given_std = given_std[::-1]
        mean, std = wanted.mean_std_255()
        self._renormalizes = not (np.allclose(given_mean, mean) and np.allclose(given_std, std))
        self.register_buffer("scale", torch.from_numpy(given_std / std).view(1, 3, 1, 1))
        self.register_buffer("shift", torch.from_numpy((given_mean - mean) / std).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if max(self._block) > 1:
            images = functional.avg_pool2d(images, self._block)
        if self._interpolates:
            images = functional.interpolate(images, self._size, mode="bilinear")
        if self._swaps_channels:
            images = torch.stack([images[:, channel] for channel in _SWAP_RED_AND_BLUE], dim=1)
        if self._renormalizes:
            images = images * self.scale + self.shift
        return images

    def in_front_of(self, original: onnx.ModelProto) -> onnx.ModelProto:
        """Return a copy of an ONNX model that starts with these same steps."""
        model = graphs.without_dead_nodes(original)  # a copy, without the shapes of its tensors
        graph = model.graph
        steps = graphs.Chain(graph, INPUT, "adapter")
        if max(self._block) > 1:
            steps.then("AveragePool", kernel_shape=self._block, strides=self._block)
        if self._interpolates:
            steps.then("Resize", np.array(self._size), mode="linear", axes=[2, 3])
            image, size = steps.nodes[-1].input
            steps.nodes[-1].input[:] = [image, "", "", size]  # it has no region and no scales
        if self._swaps_channels:
            steps.then("Gather", np.array(_SWAP_RED_AND_BLUE), axis=1)
        if self._renormalizes:
            steps.then("Mul", self.scale.cpu().numpy())
            steps.then("Add", self.shift.cpu().numpy())

        declared = onnx.ValueInfoProto()
        declared.CopyFrom(graph.input[0])
        for axis, side in zip(declared.type.tensor_type.shape.dim[2:], self._given_size, strict=True):
            axis.dim_value = side
        graphs.rename(graph, {INPUT: steps.output})
        graph.input[0].CopyFrom(declared)
        for node in reversed(steps.nodes):
            graph.node.insert(0, node)
        return onnx.shape_inference.infer_shapes(model)
