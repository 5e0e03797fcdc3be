"""The tensor names, opset and metadata that all of pipe's ONNX files have."""

import json

from pipeline.bundle.manifest import Manifest

INPUT = "images"
OUTPUT = "logits"
ACCEPTED = "accepted"  # the second output of a pack whose bundle has a threshold
BATCH_AXIS = "batch"
OPSET = 18  # the exporter's native opset, so nothing is converted; every TensorRT 10 reads it
QDQ_OPSET = 19  # the first whose QuantizeLinear and DequantizeLinear take fp16 and fp8
BF16_OPSET = 22  # the first whose Conv takes bf16


def metadata(manifest: Manifest) -> dict[str, str]:
    """Return the metadata that makes an ONNX file usable without its bundle.

    Bundles store its hash, so any change to this output makes every user's ONNX files stale.
    """
    return {
        "architecture": manifest.architecture.name,
        "labels": json.dumps(manifest.labels.names if manifest.labels else None),
        "synsets": json.dumps(manifest.labels.synsets if manifest.labels else None),
        "preprocess": json.dumps(manifest.preprocess.to_json()),
    }
