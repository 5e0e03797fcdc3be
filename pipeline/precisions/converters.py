"""The converters of the built-in precisions. They import onnx only when they run."""

from typing import TYPE_CHECKING

from pipeline.images.preprocessing import Floats
from pipeline.precisions.conversion import Conversion, Converted

if TYPE_CHECKING:
    import onnx

    from pipeline.int8.quantizer import Quantizer


def to_fp16(conversion: Conversion) -> Converted:
    import onnx

    from pipeline.convert.to_half import to_half

    return Converted(to_half(onnx.load(conversion.fp32), list(conversion.keep_float)))


def to_int8(conversion: Conversion) -> Converted:
    from pipeline.int8.search import RecipeSearch

    settings = conversion.search
    target = conversion.target

    def run(model: "onnx.ModelProto", count: int | None) -> Floats:
        return conversion.data.validation_logits(model.SerializeToString(), target, count)

    quantizer = _shared_quantizer(conversion)
    quantizer.find_layers(settings.first.keep_float)  # rejects an unknown layer name before the long work
    estimator = conversion.data.estimator(conversion.fp32)
    search = RecipeSearch(quantizer, target, run, estimator, settings.keep_accuracy)
    best = search.find(settings.first, 0 if settings.replay else settings.search_time)

    extent = "partly" if search.ran_out_of_time else "fully"
    record = {
        "recipe": best.recipe.to_json(),
        "judgement": best.estimate.to_json(settings.keep_accuracy),
        "share_in_float": quantizer.share_in_float(best.recipe),
        "recipes_tried": len(search.trials),
        "searched": extent if len(search.trials) > 1 else "no",
    }
    return Converted(quantizer.quantize(best.recipe, target), record)


def _shared_quantizer(conversion: Conversion) -> "Quantizer":
    """Return one quantizer for both targets, so that the calibration images are run only once."""
    import onnx

    from pipeline.int8.observe import BATCH
    from pipeline.int8.quantizer import Quantizer

    if "int8" not in conversion.cache:
        conversion.cache["int8"] = Quantizer(
            onnx.load(conversion.fp32), lambda: conversion.data.calibration_batches(BATCH, "Calibrating int8")
        )
    quantizer: Quantizer = conversion.cache["int8"]
    return quantizer
