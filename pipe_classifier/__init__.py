"""Take an image classifier to the fastest engine that kept its accuracy. See docs/python.md."""

from typing import TYPE_CHECKING

import stages as _stages
from pipeline import BadInput, CheckFailed, PipeError, Unavailable, __version__

if TYPE_CHECKING:
    from stages import (
        Artifact,
        Classifier,
        Guess,
        Pack,
        Prediction,
        Result,
        Row,
        audit_data,
        benchmark,
        build_engines,
        compare_results,
        compress_model,
        evaluate,
        export_onnx,
        fit_threshold,
        load_model,
        pack_model,
        train_model,
        tune_settings,
        write_report,
    )

__all__ = [
    "Artifact",
    "BadInput",
    "CheckFailed",
    "Classifier",
    "Guess",
    "Pack",
    "PipeError",
    "Prediction",
    "Result",
    "Row",
    "Unavailable",
    "__version__",
    "audit_data",
    "benchmark",
    "build_engines",
    "compare_results",
    "compress_model",
    "evaluate",
    "export_onnx",
    "fit_threshold",
    "load_model",
    "pack_model",
    "train_model",
    "tune_settings",
    "write_report",
]


def __getattr__(name: str) -> object:
    """Import a name on first use, so that a program that only predicts never imports the other stages."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(_stages, name)


def __dir__() -> list[str]:
    return list(__all__)
