"""The tensor names, opset and metadata that all of pipe's ONNX files have."""

import json
import re

from pipeline.bundle.manifest import Manifest

INPUT = "images"
OUTPUT = "logits"
ACCEPTED = "accepted"  # a server's second output, if the bundle has a threshold
ENCODED = "encoded"  # a server's input that takes an image file's bytes
CLASSIFIER_SUFFIX = "_classifier"  # of a server's model that takes INPUT
TAG_THRESHOLDS = "tag_thresholds"  # in the metadata of a multi-label model
BATCH_AXIS = "batch"
TO_CHANNELS_FIRST = [0, 3, 1, 2]  # the axes of a Transpose
TO_CHANNELS_LAST = [0, 2, 3, 1]
OPSET = 18  # the exporter's native opset, so nothing is converted; every TensorRT 10 reads it
QDQ_OPSET = 19  # the first whose QuantizeLinear and DequantizeLinear take fp16 and fp8
BF16_OPSET = 22  # the first whose Conv takes bf16


def served_name(bundle_name: str) -> str:
    """Return a bundle's name as Triton and `pipe serve` have it in their routes."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", bundle_name).strip("_-") or "model"


def metadata(manifest: Manifest) -> dict[str, str]:
    """Return the metadata that makes an ONNX file usable without its bundle.

    Bundles store its hash, so any change to this output makes every user's ONNX files stale.
    """
    thresholds = {TAG_THRESHOLDS: json.dumps(manifest.tag_thresholds)} if manifest.tag_thresholds else {}
    return thresholds | {
        "architecture": manifest.architecture.name,
        "labels": json.dumps(manifest.labels.names if manifest.labels else None),
        "synsets": json.dumps(manifest.labels.synsets if manifest.labels else None),
        "preprocess": json.dumps(manifest.preprocess.to_json()),
    }
