"""Ranks the layers of an int8 or fp8 file by the noise that they add. It reads the file as it is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pipeline.convert.to_half import half_name
from pipeline.images.preprocessing import Floats
from pipeline.int8 import fp8
from pipeline.int8.assemble import quantized_name
from pipeline.int8.graph import Graph, OnnxLayer
from pipeline.int8.observe import probe
from pipeline.int8.placement import FP8, quantized_tensors
from pipeline.int8.quantizer import graph_to_quantize
from pipeline.onnx_io.simulation import with_rounding_simulated
from stages.explain.records import LayerNoise, decibels

_POOR_SNR_DB = 15  # a good range gives 25 to 45
_HEAVY_CLIPPING = 0.01


@dataclass
class _QuantizationNoise:
    """Running sums of the error that one QuantizeLinear adds."""

    signal: float = 0
    noise: float = 0
    clipped_count: int = 0
    count: int = 0

    def add(self, values: Floats, scale: float, zero_point: NDArray[Any]) -> None:
        steps = values / scale
        if zero_point.dtype == fp8.DTYPE:
            rounded = fp8.nearest(steps)
            is_clipped = np.abs(steps) > fp8.LARGEST
        else:
            limits = np.iinfo(zero_point.dtype)
            integers = np.rint(steps)
            rounded = np.clip(integers, limits.min - int(zero_point), limits.max - int(zero_point))
            is_clipped = rounded != integers
        error = rounded * scale - values
        self.signal += float(np.vdot(values, values))
        self.noise += float(np.vdot(error, error))
        self.clipped_count += int(is_clipped.sum())
        self.count += values.size

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def clipped_share(self) -> float:
        return self.clipped_count / self.count


class _OutputComparison:
    """Running sums, for each channel, that compare a layer's int8 output with its fp32 output."""

    def __init__(self, layer: OnnxLayer) -> None:
        self._channel_axis = 1 if layer.node.op_type == "Conv" else -1
        self._sums = np.zeros((3, len(layer.weight)))

    def add(self, fp32: Floats, int8: Floats) -> None:
        x = self._by_channel(fp32)
        y = self._by_channel(int8)
        self._sums += np.array([(x * x).sum(axis=1), (x * y).sum(axis=1), (y * y).sum(axis=1)])

    @property
    def snr_db(self) -> float:
        """Equalization has rescaled the channels, so each is compared at its least-squares scale."""
        xx, xy, yy = self._sums
        residual = float((xx - xy**2 / np.maximum(yy, 1e-30)).sum())
        return decibels(xx.sum(), max(residual, 0))

    def _by_channel(self, values: Floats) -> NDArray[np.float64]:
        channels_first = np.moveaxis(values, self._channel_axis, 0)
        return channels_first.reshape(len(channels_first), -1).astype(np.float64)


def rank(fp32: Path, int8: Path, target: str, batches: Iterator[Floats]) -> list[LayerNoise]:
    """Return the faulty layers in running order, since a fault affects later ones, and then the noisiest."""
    fp32_graph = graph_to_quantize(onnx.load(fp32))
    int8_graph = Graph(with_rounding_simulated(onnx.load(int8)))
    layers = fp32_graph.layers
    placements = {layer: quantized_tensors(fp32_graph, [layer], target) for layer in layers}
    tensors = [name for placement in placements.values() for name in placement]
    noises, comparisons = _measure(fp32_graph, int8_graph, tensors, batches)

    # A tensor's noise is attributed to the layers that read it, or if none does, to those that produce it.
    inputs = {layer: {layer.input, placements[layer].get(layer.input)} for layer in layers}
    all_inputs = {name for names in inputs.values() for name in names}
    findings = []
    for layer in layers:
        if f"{layer.name}.W/integers" not in int8_graph.constants:  # kept in float
            continue
        attributed = [
            name
            for name in placements[layer]
            if name in noises and (name in inputs[layer] or name not in all_inputs)
        ]
        worst = min(attributed, key=lambda name: noises[name].snr_db)
        noise = noises[worst]
        side = "input" if worst in inputs[layer] else "output"
        fault = _describe_fault(noise, side, "fp8" if target == FP8 else "int8")
        sharing = [other.name for other in layers if worst in placements[other]]
        keep_float = list(dict.fromkeys([layer.name, *sharing]))
        findings.append(
            LayerNoise(
                layer.name, noise.snr_db, comparisons[layer].snr_db, fault, keep_float, noise.clipped_share
            )
        )
    return sorted(findings, key=lambda finding: -math.inf if finding.fault else finding.own_snr_db)


def _measure(
    fp32_graph: Graph, int8_graph: Graph, tensors: list[str], batches: Iterator[Floats]
) -> tuple[dict[str, _QuantizationNoise], dict[OnnxLayer, _OutputComparison]]:
    """Run both graphs. Measure the noise of each tensor that the file quantizes, and each layer's output."""
    quantize_nodes = {
        name: int8_graph.producers[quantized_name(name)]
        for name in tensors
        if quantized_name(name) in int8_graph.producers
    }
    outputs = [layer.output for layer in fp32_graph.layers]
    # In TensorRT's file a layer's output is in fp16, and named accordingly.
    int8_names = {
        name: half_name(name) if half_name(name) in int8_graph.producers else name for name in outputs
    }
    unquantized = [node.input[0] for node in quantize_nodes.values()]
    run_fp32 = probe(fp32_graph, outputs)
    run_int8 = probe(int8_graph, [*int8_names.values(), *unquantized], simulate=True)
    noises = {name: _QuantizationNoise() for name in quantize_nodes}
    comparisons = {layer: _OutputComparison(layer) for layer in fp32_graph.layers}
    for images in batches:
        fp32_values = run_fp32(images)
        int8_values = run_int8(images)
        for name, node in quantize_nodes.items():
            source, scale, zero_point = node.input
            values = np.maximum(int8_values[source], np.float32(fp32_graph.floor_of(name)))
            noises[name].add(values, float(int8_graph.constants[scale]), int8_graph.constants[zero_point])
        for layer, comparison in comparisons.items():
            comparison.add(fp32_values[layer.output], int8_values[int8_names[layer.output]])
    return noises, comparisons


def _describe_fault(noise: _QuantizationNoise, side: str, precision: str) -> str | None:
    if noise.snr_db < _POOR_SNR_DB:
        if noise.clipped_share > _HEAVY_CLIPPING:
            return f"has {noise.clipped_share:.0%} of its {side} clipped by its {precision} range"
        return f"has an {precision} range at its {side} that is too wide for most values"
    return None
