"""The check that an ONNX file must pass before it counts: valid, and close to the reference."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.errors import CheckFailed, summarize
from pipeline.images.preprocessing import Floats, Pixels
from pipeline.onnx_io.contract import INPUT, OnnxVariant
from pipeline.onnx_io.ort_session import open_session

IMAGES = 16
# The most that the logits may be off, as a share of their spread. Unrelated logits are off by 1.4.
# The int8 limit catches a broken file; what a sound one costs in accuracy is held to the budget.
LIMITS = {"fp32": 1e-3, "fp16": 5e-2, "int8": 0.7}
_ADVICE = {
    "fp32": "The exporter mistranslated an operator: try a newer torch and onnxscript.",
    "fp16": "Its values may not fit in 16 bits: `pipe explain --precision fp16` finds the layers.",
    "int8": "Give --calibration images more like the real ones, or use --precision fp16.",
}


def relative_error(logits: Floats, reference: Floats) -> float:
    """Measured about each image's mean, since a shift of all of its logits changes no probability."""
    actual, expected = (x - x.mean(axis=1, keepdims=True, dtype=np.float64) for x in (logits, reference))
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def check(
    path: Path, form: OnnxVariant, images: Floats | Pixels, reference: Floats, *, may_be_far: bool = False
) -> dict[str, Any]:
    """Run the file on all the images at once and on each alone, and say how far it is from `reference`."""

    def fail(cause: str) -> CheckFailed:
        return CheckFailed(f"The {form} ONNX file was not kept: {cause}. {_ADVICE[form.precision]}")

    try:
        onnx.checker.check_model(path, full_check=True)
        session = open_session(path, simulate_int8=form.target == "tensorrt")
        (together,) = session.run(None, {INPUT: images})
        alone = np.concatenate([session.run(None, {INPUT: image[None]})[0] for image in images])
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise fail(f"it does not run ({summarize(error)})") from error
    if not together.shape == alone.shape == reference.shape:
        raise fail(f"its output has the shape {together.shape}, and the reference's {reference.shape}")
    if not np.isfinite([together, alone]).all():
        raise fail("its outputs are not finite")
    worst, limit = max(relative_error(x, reference) for x in (together, alone)), LIMITS[form.precision]
    if not (worst <= limit or may_be_far):
        raise fail(
            f"its logits are off the reference's by {worst:.1%} of their spread, over the {limit:.1%} allowed"
        )
    return {
        "images": len(images),
        "batch_sizes": [1, len(images)],
        "relative_error": worst,
        "agreement": float(np.mean(together.argmax(axis=1) == reference.argmax(axis=1))),
    }
