"""Makes the ONNX files that give each image's features after its logits."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.errors import Unavailable
from pipeline.images.preprocessing import Floats
from pipeline.onnx_io.ort_session import open_session, run_batches
from pipeline.precisions.registry import PRECISIONS
from pipeline.precisions.variants import FP32_ONNX, OnnxVariant
from stages.common.calibration import Calibration

if TYPE_CHECKING:
    import onnx

_BATCH_SIZE = 8
_BATCHES_TO_COMPARE = 12


def add_features(
    model: "onnx.ModelProto", variant: OnnxVariant, bundle: Bundle, calibration: Calibration
) -> int:
    """Widen the model's output, in place, and return the number of features."""
    import onnx

    from pipeline.convert import feature_output, onnx_head

    if onnx_head.find_head(model) is None:
        events.warn("The model ends in no linear layer, so its logits stand in for its features.")
    own = open_session(
        feature_output.features_only(model).SerializeToString(), simulate=variant.target == "tensorrt"
    )
    blank = run_batches(own, [np.zeros((1, *bundle.preprocess.shape), np.float32)])
    scales = np.ones(blank.shape[1], np.float32)
    if PRECISIONS[variant.precision].needs_calibration:
        fp32_model = feature_output.features_only(onnx.load(bundle.verified(FP32_ONNX.file)))
        fp32 = open_session(fp32_model.SerializeToString())
        batches = partial(
            calibration.calibration_batches, _BATCH_SIZE, "Comparing features", _BATCHES_TO_COMPARE
        )
        scales = _scales_to_match(
            run_batches(fp32, batches()), run_batches(own, batches()), variant.precision
        )
    feature_output.append_features(model, bundle.manifest.architecture.classes, scales)
    return len(scales)


def _scales_to_match(fp32: Floats, quantized: Floats, precision: str) -> Floats:
    """Equalization has rescaled each channel. Return the factors that undo that, by least squares."""
    if fp32.shape != quantized.shape:
        raise Unavailable(f"In {precision}, some of this model's features were pruned. Use --precision fp32.")
    energies = np.square(quantized, dtype=np.float64).sum(axis=0)
    return np.asarray((fp32 * quantized).sum(axis=0) / np.maximum(energies, 1e-30), np.float32)
