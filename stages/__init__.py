"""The Python API, which docs/python.md describes. Only the names in `__all__` are public.

Beside it is one module for each command of `pipe`, each a plain function that returns a result.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.results.records import Result, Row
    from stages.api.classifier import Classifier
    from stages.api.functions import (
        benchmark,
        build_engines,
        compare_results,
        evaluate,
        export_onnx,
        load_model,
        pack_model,
        train_model,
        tune_settings,
        write_report,
    )
    from stages.common.exporter import Artifact
    from stages.pack import Pack
    from stages.predict import Guess, Prediction

__all__ = [
    "Artifact",
    "Classifier",
    "Guess",
    "Pack",
    "Prediction",
    "Result",
    "Row",
    "benchmark",
    "build_engines",
    "compare_results",
    "evaluate",
    "export_onnx",
    "load_model",
    "pack_model",
    "train_model",
    "tune_settings",
    "write_report",
]
_HOMES = ("stages.api.classifier", "stages.predict", "stages.api.functions")


def __getattr__(name: str) -> object:
    """Only on use, since every command starts by importing this package."""
    if name not in __all__:
        raise AttributeError(f"module 'stages' has no attribute '{name}'")
    homes = (importlib.import_module(home) for home in _HOMES)
    return next(getattr(home, name) for home in homes if hasattr(home, name))
