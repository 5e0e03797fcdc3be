"""What all of pipe's ONNX files have in common."""

import json
from dataclasses import asdict

from pipeline.bundle.manifest import Manifest

INPUT, OUTPUT, BATCH_AXIS = "images", "logits", "batch"
OPSET = 18  # the exporter's own, so nothing is converted; every TensorRT 10 reads it


def metadata(manifest: Manifest) -> dict[str, str]:
    """What an ONNX file needs in order to be used away from its bundle."""
    return {
        "architecture": manifest.architecture.name,
        "labels": json.dumps(manifest.labels.names if manifest.labels else None),
        "synsets": json.dumps(manifest.labels.synsets if manifest.labels else None),
        "preprocess": json.dumps(asdict(manifest.preprocess)),
    }
