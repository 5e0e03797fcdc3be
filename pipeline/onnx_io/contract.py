"""What all of pipe's ONNX files have in common, and which there are."""

import json
from dataclasses import asdict
from typing import NamedTuple

from pipeline.bundle.manifest import Manifest
from pipeline.images.preprocessing import FLOAT32

INPUT, OUTPUT, BATCH_AXIS = "images", "logits", "batch"
OPSET = 18  # the exporter's own, so nothing is converted; every TensorRT 10 reads it
PRECISIONS = ("fp32", "fp16", "int8")
"""Those that have files of their own."""


class OnnxVariant(NamedTuple):
    """One ONNX file. int8 has two, since the graph that a CPU fuses is not one that TensorRT parses."""

    precision: str
    target: str
    input_type: str = FLOAT32

    @classmethod
    def of(cls, precision: str, target: str, input_type: str = FLOAT32) -> "OnnxVariant":
        """The file that runs at `precision`. For tf32 and bf16, an engine narrows fp32's itself."""
        stored = precision if precision in PRECISIONS else "fp32"
        return cls(stored, target if precision == "int8" else "any", input_type)

    def __str__(self) -> str:
        return "-".join(part for part in self if part not in ("any", FLOAT32))

    @property
    def file(self) -> str:
        return f"onnx/{self}.onnx"


FP32, FP16 = OnnxVariant("fp32", "any"), OnnxVariant("fp16", "any")
FORMS = (FP32, FP16, OnnxVariant("int8", "cpu"), OnnxVariant("int8", "tensorrt"))


def metadata(manifest: Manifest) -> dict[str, str]:
    """What an ONNX file needs in order to be used away from its bundle."""
    return {
        "architecture": manifest.architecture.name,
        "labels": json.dumps(manifest.labels.names if manifest.labels else None),
        "synsets": json.dumps(manifest.labels.synsets if manifest.labels else None),
        "preprocess": json.dumps(asdict(manifest.preprocess)),
    }
