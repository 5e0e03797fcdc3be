"""Ranks the layers of an int8 file by the noise that their rounding adds. It reads the file as it is."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pipeline.images.preprocessing import Floats
from pipeline.int8 import graph as int8_graph
from pipeline.int8.graph import Graph
from pipeline.int8.observe import probe
from pipeline.int8.placement import quantized_tensors
from pipeline.int8.prune import pruned
from stages.explain.findings import Layer, decibels

_POOR_DB = 15  # a sound grid gives 25 to 45
_MUCH_CLIPPED = 0.01


def rank(fp32: Path, int8: Path, target: str, batches: Iterator[Floats]) -> list[Layer]:
    """The faulty ones in running order, since a fault upsets those after it; then the noisiest."""
    exact, rounded = pruned(onnx.load(fp32)), Graph(onnx.load(int8))
    placed = {layer: quantized_tensors(exact, [layer], target) for layer in exact.layers}
    grids = {
        name: rounded.makers[f"{name}/bytes"]
        for each in placed.values()
        for name in each
        if f"{name}/bytes" in rounded.makers
    }
    outputs = [layer.output for layer in exact.layers]
    run_exact = probe(exact, outputs)
    run_rounded = probe(rounded, [*outputs, *(node.input[0] for node in grids.values())], simulate_int8=True)
    local: dict[str, Any] = defaultdict(lambda: np.zeros(4))  # signal, noise, clipped values, all values
    products: dict[int8_graph.Layer, Any] = defaultdict(float)
    for images in batches:
        before, after = run_exact(images), run_rounded(images)
        for name, node in grids.items():
            scale, zero = (rounded.constants[each] for each in node.input[1:])
            floor = exact.floor_of(name)
            local[name] += _rounding(np.maximum(after[node.input[0]], np.float32(floor)), float(scale), zero)
        for layer in exact.layers:
            x, y = (_by_channel(layer, values[layer.output]) for values in (before, after))
            products[layer] += np.array([(x * x).sum(axis=1), (x * y).sum(axis=1), (y * y).sum(axis=1)])

    # A tensor is laid to the layers that read it; failing those, to the ones that write it.
    read = {layer.input for layer in exact.layers} | {placed[x].get(x.input) for x in exact.layers}
    found = []
    for layer in (layer for layer in exact.layers if f"{layer.name}.W/integers" in rounded.constants):
        inputs = {layer.input, placed[layer].get(layer.input)}
        own = [name for name in placed[layer] if name in grids and (name in inputs or name not in read)]
        worst = min(own, key=lambda name: decibels(*local[name][:2]))
        own_db, clipped = decibels(*local[worst][:2]), float(local[worst][2] / local[worst][3])
        fault, side = None, "input" if worst in inputs else "output"
        if own_db < _POOR_DB:
            too_wide = f"has an int8 range at its {side} that is too wide for most values"
            fault = (
                f"has {clipped:.0%} of its {side} clipped by its int8 range"
                if clipped > _MUCH_CLIPPED
                else too_wide
            )
        # Equalising has scaled each channel, so each is compared at its best scale.
        xx, xy, yy = products[layer]
        total_db = decibels(xx.sum(), max(float((xx - xy**2 / np.maximum(yy, 1e-30)).sum()), 0))
        sharing = [each.name for each in exact.layers if worst in placed[each]]
        found.append(
            Layer(layer.name, own_db, total_db, fault, list(dict.fromkeys([layer.name, *sharing])), clipped)
        )
    return sorted(found, key=lambda layer: -math.inf if layer.fault else layer.own_snr_db)


def _rounding(values: Floats, scale: float, zero: NDArray[Any]) -> list[float]:
    limits, steps = np.iinfo(zero.dtype), np.rint(values / scale) + int(zero)
    held = np.clip(steps, limits.min, limits.max)
    error = (held - int(zero)) * scale - values
    return [
        float(np.vdot(values, values)),
        float(np.vdot(error, error)),
        float((held != steps).sum()),
        values.size,
    ]


def _by_channel(layer: int8_graph.Layer, values: Floats) -> NDArray[np.float64]:
    axis = 1 if layer.node.op_type == "Conv" else -1
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).astype(np.float64)
