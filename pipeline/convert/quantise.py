"""Calibrated int8, as QuantizeLinear and DequantizeLinear pairs, through ONNX Runtime's quantiser."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from pipeline.convert.contract import INPUT
from pipeline.preprocess import Floats

CALIBRATION_BATCH = 4
"""A range is the mean over batches of this size of their extremes, so that no one outlier sets it."""

_PRODUCTS = ["Conv", "Gemm", "MatMul"]


class _Reader:
    def __init__(self, batches: Iterator[Floats]) -> None:
        self._batches = batches

    def get_next(self) -> dict[str, Floats] | None:
        return next(({INPUT: images} for images in self._batches), None)


def quantise(source: Path, destination: Path, target: str, batches: Iterator[Floats]) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    settings = _for_cpu(onnx.load(source).graph) if target == "cpu" else _for_tensorrt()
    settings["extra_options"] |= {"CalibMovingAverage": True, "WeightSymmetric": True}
    quantize_static(
        source,
        destination,
        _Reader(batches),
        quant_format=QuantFormat.QDQ,
        per_channel=True,
        weight_type=QuantType.QInt8,
        activation_type=QuantType.QUInt8 if target == "cpu" else QuantType.QInt8,
        calibration_providers=["CPUExecutionProvider"],
        **settings,
    )
    return onnx.load(destination, format="protobuf")


def _for_cpu(graph: onnx.GraphProto) -> dict[str, Any]:
    """Convolutions and what joins them stay in bytes throughout, which is where the speed comes from."""
    from_convolutions = {node.output[0] for node in graph.node if node.op_type == "Conv"}
    return {
        "op_types_to_quantize": [*_PRODUCTS, "Add", "Relu", "Clip", "MaxPool"],
        # A transformer's residual stream has outliers that eight bits cannot hold.
        "nodes_to_exclude": [
            node.name
            for node in graph.node
            if node.op_type == "Add" and from_convolutions.isdisjoint(node.input)
        ],
        # Seven-bit weights: without VNNI, sums of pairs of eight-bit products saturate in silence.
        "reduce_range": True,
        # Logits rounded to 256 levels would tie.
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    }


def _for_tensorrt() -> dict[str, Any]:
    """TensorRT parses only zero points of 0 and float biases, and fuses only past unquantised outputs."""
    return {
        "op_types_to_quantize": _PRODUCTS,
        "extra_options": {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": _PRODUCTS,
        },
    }
