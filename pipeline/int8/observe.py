"""What the calibration images bring about inside the fp32 model. One pass serves every recipe and target."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper
from scipy.linalg import blas

from pipeline.errors import PipeError
from pipeline.images.preprocessing import Floats
from pipeline.int8.graph import Graph, Layer
from pipeline.onnx_io.graphs import attribute
from pipeline.onnx_io.ort_session import open_session

BATCH = 8
_PATCHES_PER_IMAGE = 64
_SAMPLES_PER_IMAGE = 4
_WIDEST_COVARIANCE = 5000  # 100 MB. A wider layer is rounded to nearest
_ROWS_PER_UPDATE = 500


@dataclass(frozen=True)
class Activation:
    lows: Floats
    """For each image and channel, the lowest value."""
    highs: Floats
    samples: Floats
    """Whole rows of channels, from random places."""
    places: int
    """How many values one image has in each channel."""

    def over(self, divisors: Floats) -> "Activation":
        return Activation(self.lows / divisors, self.highs / divisors, self.samples / divisors, self.places)


class Moments:
    """The mean and covariance of the patches that a layer multiplies its weights with, group by group."""

    def __init__(self, layer: Layer) -> None:
        shape = (layer.groups, layer.weight[0].size)
        self._sum, self._count = np.zeros(shape), 0
        self._products = np.zeros((*shape, shape[1]), np.float32) if shape[1] <= _WIDEST_COVARIANCE else None
        self._pending: list[Floats] = []
        self._origin: Floats | None = None

    def add(self, patches: Floats) -> None:
        if self._origin is None:  # products about a point near the mean lose no digits
            self._origin = patches.mean(axis=0)
        self._pending.append(patches - self._origin)
        if sum(map(len, self._pending)) >= _ROWS_PER_UPDATE:
            self._flush()

    def close(self) -> None:
        self._flush()
        offset = (self._sum / self._count).astype(np.float32)
        self.mean: Floats = self._origin + offset  # type: ignore[operator]
        self.covariance = self._products
        """Only its lower triangle is right."""
        if self.covariance is not None:
            self.covariance /= self._count
            self.covariance -= offset[:, :, None] * offset[:, None, :]

    def _flush(self) -> None:
        if not self._pending:
            return
        rows, self._pending = np.concatenate(self._pending), []
        self._sum += rows.sum(axis=0, dtype=np.float64)
        self._count += len(rows)
        if self._products is not None:
            for group, products in zip(rows.transpose(1, 0, 2), self._products, strict=True):
                blas.ssyrk(1, np.ascontiguousarray(group).T, beta=1, c=products.T, overwrite_c=True)


@dataclass(frozen=True)
class Observations:
    activations: dict[str, Activation]
    moments: dict[Layer, Moments]


def probe(
    graph: Graph, tensors: Iterable[str], *, simulate_int8: bool = False
) -> Callable[[Floats], dict[str, Floats]]:
    """What runs the graph, and gives these tensors and its input."""
    model, names = (
        graph.rebuilt(graph.nodes, {}),
        [name for name in dict.fromkeys(tensors) if name != graph.input],
    )
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    session = open_session(model.SerializeToString(), simulate_int8=simulate_int8)
    return lambda images: (
        dict(zip(names, session.run(names, {graph.input: images}), strict=False)) | {graph.input: images}
    )


def observe(graph: Graph, tensors: Collection[str], batches: Iterable[Floats]) -> Observations:
    run = probe(graph, tensors)
    random = np.random.default_rng(0)
    moments = {layer: Moments(layer) for layer in graph.layers}
    parts: dict[str, list[tuple[Floats, Floats, Floats]]] = defaultdict(list)
    places = {}
    for images in batches:
        values = run(images)
        for name in tensors:
            # Some transformers move the batch off the first axis, or fold their windows into it.
            moved = np.moveaxis(values[name], graph.channel_axis(name), 1)
            planes = moved.reshape(*moved.shape[:2], -1)
            lows, highs = planes.min(axis=2), planes.max(axis=2)
            if not np.isfinite([lows, highs]).all():
                raise PipeError(f"The model's {name} is not finite, so it has no range. Check its weights.")
            picks = (
                random.integers(side, size=len(images) * _SAMPLES_PER_IMAGE) for side in planes.shape[::2]
            )
            parts[name].append((lows, highs, planes[next(picks), :, next(picks)]))
            places[name] = planes.shape[2]
        for layer in graph.layers:
            moments[layer].add(_patches(layer, values[layer.input], len(images) * _PATCHES_PER_IMAGE, random))
    for each in moments.values():
        each.close()
    activations = {}
    for name, found in parts.items():
        lows, highs, samples = map(np.concatenate, zip(*found, strict=True))
        activations[name] = Activation(lows, highs, samples, places[name])
    return Observations(activations, moments)


def _patches(layer: Layer, values: Floats, most: int, random: np.random.Generator) -> Floats:
    """Rows, groups, and then what a row of the weight is multiplied with."""
    if layer.node.op_type != "Conv":
        rows = values.reshape(-1, 1, values.shape[-1])
        return rows[random.permutation(len(rows))[:most]]
    top, left, bottom, right = attribute(layer.node, "pads", [0] * 4)
    down, across = attribute(layer.node, "strides", [1, 1])
    gaps = attribute(layer.node, "dilations", [1, 1])
    reach = [(side - 1) * gap + 1 for side, gap in zip(layer.weight.shape[2:], gaps, strict=True)]
    padded = (
        np.pad(values, [(0, 0), (0, 0), (top, bottom), (left, right)])
        if top + left + bottom + right
        else values
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(reach), axis=(2, 3))  # type: ignore[call-overload]
    windows = windows[:, :, ::down, ::across, :: gaps[0], :: gaps[1]].transpose(0, 2, 3, 1, 4, 5)
    picks = np.sort(random.permutation(np.prod(windows.shape[:3]))[:most])
    return np.asarray(
        windows[np.unravel_index(picks, windows.shape[:3])].reshape(len(picks), layer.groups, -1)
    )
