"""One module or folder for each command of `pipe`, each with a plain function that returns a result.

The names in `__all__` are the Python API, which users import from `pipe_classifier`. All else is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.results.records import Result, Row
    from pipeline.runtime.predictions import Guess, Prediction
    from stages.api.classifier import Classifier
    from stages.api.functions import (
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
    from stages.common.artifacts import Artifact
    from stages.pack import Pack

__all__ = [
    "Artifact",
    "Classifier",
    "Guess",
    "Pack",
    "Prediction",
    "Result",
    "Row",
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
_MODULE_OF = {
    "Artifact": "stages.common.artifacts",
    "Classifier": "stages.api.classifier",
    "Guess": "pipeline.runtime.predictions",
    "Pack": "stages.pack",
    "Prediction": "pipeline.runtime.predictions",
    "Result": "pipeline.results.records",
    "Row": "pipeline.results.records",
} | {name: "stages.api.functions" for name in __all__ if name.islower()}


def __getattr__(name: str) -> object:
    """Import a public name on first use, because every command starts by importing this package."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'stages' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
