"""Calibration: collects statistics inside the fp32 model. One pass serves every recipe and target."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from onnx import TensorProto, helper
from scipy.linalg import blas

from pipeline.errors import PipeError
from pipeline.images.preprocessing import Floats
from pipeline.int8.graph import Graph, OnnxLayer
from pipeline.onnx_io.graphs import attribute
from pipeline.onnx_io.ort_session import open_session

BATCH = 8
_PATCHES_PER_IMAGE = 64
_SAMPLES_PER_IMAGE = 4
_MAX_COVARIANCE_SIZE = 5000  # 100 MB. The weights of a wider layer are rounded to nearest
_ROWS_PER_UPDATE = 500


@dataclass(frozen=True)
class ActivationStats:
    lows: Floats
    """The minimum of each image and channel: [images, channels]."""
    highs: Floats
    samples: Floats
    """The values at random positions: [samples, channels]."""
    positions: int
    """The number of values that one image has in each channel."""

    def divided_by(self, divisors: Floats) -> Self:
        return replace(
            self, lows=self.lows / divisors, highs=self.highs / divisors, samples=self.samples / divisors
        )


class PatchMoments:
    """The mean and covariance of a layer's input patches, for each of its groups."""

    def __init__(self, layer: OnnxLayer) -> None:
        patch_size = layer.weight[0].size
        self._count = 0
        self._sum = np.zeros((layer.groups, patch_size))
        self._products: Floats | None = None
        if patch_size <= _MAX_COVARIANCE_SIZE:
            self._products = np.zeros((layer.groups, patch_size, patch_size), np.float32)
        self._pending: list[Floats] = []
        self._origin: Floats | None = None

    def add(self, patches: Floats) -> None:
        if self._origin is None:  # centring near the mean avoids cancellation in float32
            self._origin = patches.mean(axis=0)
        self._pending.append(patches - self._origin)
        if sum(map(len, self._pending)) >= _ROWS_PER_UPDATE:
            self._flush()

    def finalize(self) -> None:
        """Compute `mean` and `covariance`."""
        assert self._origin is not None
        self._flush()
        offset = (self._sum / self._count).astype(np.float32)
        self.mean: Floats = self._origin + offset
        self.covariance = self._products
        """Only its lower triangle is valid."""
        if self.covariance is not None:
            self.covariance /= self._count
            self.covariance -= offset[:, :, None] * offset[:, None, :]

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = np.concatenate(self._pending)
        self._pending = []
        self._sum += rows.sum(axis=0, dtype=np.float64)
        self._count += len(rows)
        if self._products is not None:
            for group, products in zip(rows.transpose(1, 0, 2), self._products, strict=True):
                blas.ssyrk(1, np.ascontiguousarray(group).T, beta=1, c=products.T, overwrite_c=True)


@dataclass(frozen=True)
class Observations:
    activations: dict[str, ActivationStats]
    moments: dict[OnnxLayer, PatchMoments]


def probe(
    graph: Graph, tensors: Iterable[str], *, simulate: bool = False
) -> Callable[[Floats], dict[str, Floats]]:
    """Return a function that runs the graph on a batch, and returns these tensors and the input by name."""
    names = [name for name in dict.fromkeys(tensors) if name != graph.input]
    model = graph.to_model(graph.nodes, {})
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    session = open_session(model.SerializeToString(), simulate=simulate)

    def run(images: Floats) -> dict[str, Floats]:
        inputs = {graph.input: images}
        outputs = session.run(names, inputs)  # with no names, it returns every output
        return dict(zip(names, outputs, strict=False)) | inputs

    return run


def observe(graph: Graph, tensors: Collection[str], batches: Iterable[Floats]) -> Observations:
    """Run the calibration batches, and collect statistics of these tensors and of every layer's input."""
    run = probe(graph, tensors)
    rng = np.random.default_rng(0)
    moments = {layer: PatchMoments(layer) for layer in graph.layers}
    batch_stats: dict[str, list[ActivationStats]] = defaultdict(list)
    for images in batches:
        values = run(images)
        for name in tensors:
            # Some transformers move the batch off the first axis, or fold their windows into it.
            channels_first = np.moveaxis(values[name], graph.channel_axis(name), 1)
            stats = _batch_stats(channels_first, len(images) * _SAMPLES_PER_IMAGE, rng)
            if not np.isfinite([stats.lows, stats.highs]).all():
                raise PipeError(
                    f"The tensor {name} holds NaN or infinity, so it cannot be calibrated. "
                    "Check the model's weights."
                )
            batch_stats[name].append(stats)
        for layer in graph.layers:
            patches = _sample_patches(layer, values[layer.input], len(images) * _PATCHES_PER_IMAGE, rng)
            moments[layer].add(patches)
    for layer_moments in moments.values():
        layer_moments.finalize()
    return Observations({name: _concatenate(parts) for name, parts in batch_stats.items()}, moments)


def _batch_stats(values: Floats, sample_count: int, rng: np.random.Generator) -> ActivationStats:
    planes = values.reshape(*values.shape[:2], -1)
    rows = rng.integers(planes.shape[0], size=sample_count)
    positions = rng.integers(planes.shape[2], size=sample_count)
    return ActivationStats(
        lows=planes.min(axis=2),
        highs=planes.max(axis=2),
        samples=planes[rows, :, positions],
        positions=planes.shape[2],
    )


def _concatenate(parts: list[ActivationStats]) -> ActivationStats:
    return ActivationStats(
        lows=np.concatenate([part.lows for part in parts]),
        highs=np.concatenate([part.highs for part in parts]),
        samples=np.concatenate([part.samples for part in parts]),
        positions=parts[-1].positions,
    )


def _sample_patches(layer: OnnxLayer, values: Floats, max_count: int, rng: np.random.Generator) -> Floats:
    """Return random rows of the layer's unfolded (im2col) input: [patches, groups, patch size]."""
    if layer.node.op_type != "Conv":
        rows = values.reshape(-1, 1, values.shape[-1])
        return rows[rng.permutation(len(rows))[:max_count]]
    top, left, bottom, right = attribute(layer.node, "pads", [0] * 4)
    stride_y, stride_x = attribute(layer.node, "strides", [1, 1])
    dilation_y, dilation_x = attribute(layer.node, "dilations", [1, 1])
    height, width = layer.weight.shape[2:]
    window_shape = ((height - 1) * dilation_y + 1, (width - 1) * dilation_x + 1)
    if top or left or bottom or right:
        values = np.pad(values, [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows = np.lib.stride_tricks.sliding_window_view(values, window_shape, axis=(2, 3))  # type: ignore[call-overload]
    windows = windows[:, :, ::stride_y, ::stride_x, ::dilation_y, ::dilation_x].transpose(0, 2, 3, 1, 4, 5)
    indices = np.sort(rng.permutation(np.prod(windows.shape[:3]))[:max_count])
    patches = windows[np.unravel_index(indices, windows.shape[:3])]
    return np.asarray(patches.reshape(len(indices), layer.groups, -1))
