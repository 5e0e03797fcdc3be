"""Calibrated int8, as QuantizeLinear and DequantizeLinear pairs, through ONNX Runtime's quantiser."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from pipeline.convert.contract import INPUT
from pipeline.preprocess import Floats

CALIBRATION_BATCH = 4
"""A range is the mean over batches of this size of their extremes, so that no one outlier sets it."""

_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_JOINTS = ["Add", "Relu", "Clip", "MaxPool"]

Ranges = Any
"""ONNX Runtime's record of the lowest and highest value of each tensor."""


class _Reader:
    def __init__(self, batches: Iterator[Floats]) -> None:
        self._batches = batches

    def get_next(self) -> dict[str, Floats] | None:
        return next(({INPUT: images} for images in self._batches), None)


def calibrate(source: Path, batches: Iterator[Floats]) -> Ranges:
    """The slow half of quantising, which both int8 forms share."""
    from onnxruntime.quantization import create_calibrator

    with tempfile.TemporaryDirectory() as folder:
        probed = str(Path(folder) / "probed.onnx")
        calibrator = create_calibrator(
            source, _PRODUCTS + _JOINTS, probed, extra_options={"moving_average": True}
        )
        calibrator.collect_data(_Reader(batches))
        return calibrator.compute_data()


def quantise(source: Path, ranges: Ranges, target: str) -> onnx.ModelProto:
    from onnxruntime.quantization import QDQQuantizer, QuantType

    model = onnx.shape_inference.infer_shapes(onnx.load(source))
    quantiser = QDQQuantizer(
        model,
        per_channel=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8 if target == "cpu" else QuantType.QInt8,
        tensors_range=copy.deepcopy(ranges),  # it changes them
        nodes_to_quantize=[],
        **_for_cpu(model.graph) if target == "cpu" else _for_tensorrt(),
    )
    quantised: onnx.ModelProto = quantiser.quantize_model()
    quantiser.model.topological_sort()
    return quantised


def _for_cpu(graph: onnx.GraphProto) -> dict[str, Any]:
    """Convolutions and what joins them stay in bytes throughout, which is where the speed comes from."""
    convolved = {node.output[0] for node in graph.node if node.op_type == "Conv"}
    return {
        "op_types_to_quantize": _PRODUCTS + _JOINTS,
        # A transformer's residual stream has outliers that eight bits cannot hold.
        "nodes_to_exclude": [
            n.name for n in graph.node if n.op_type == "Add" and convolved.isdisjoint(n.input)
        ],
        # Seven-bit weights: without VNNI, sums of pairs of eight-bit products saturate in silence.
        "reduce_range": True,
        # Logits rounded to 256 levels would tie.
        "extra_options": {"WeightSymmetric": True, "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    }


def _for_tensorrt() -> dict[str, Any]:
    """TensorRT parses only zero points of 0 and float biases, and fuses only past unquantised outputs."""
    return {
        "op_types_to_quantize": _PRODUCTS,
        "nodes_to_exclude": [],
        "reduce_range": False,
        "extra_options": {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": _PRODUCTS,
        },
    }
