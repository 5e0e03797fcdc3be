"""The commands. Each turns flags into a stage's options, calls the stage, and shows its result."""

import importlib
from collections.abc import Callable

# Each one's module, which is imported only when it is needed: `predict` has to start quickly.
BY_NAME = {
    "run": "run",
    "train": "models",
    "load": "models",
    "export": "files",
    "build": "files",
    "tune": "measuring",
    "bench": "measuring",
    "eval": "measuring",
    "predict": "predict",
    "pack": "files",
    "explain": "judging",
    "compare": "judging",
    "report": "judging",
    "bench-train": "timing",
    "bench-feed": "timing",
    "profile": "timing",
    "pretrain": "models",
    "summary": "models",
    "list": "machine",
    "doctor": "machine",
}


def named(name: str) -> Callable[..., None]:
    command: Callable[..., None] = getattr(
        importlib.import_module(f"{__name__}.{BY_NAME[name]}"), f"{name.replace('-', '_')}_command"
    )
    return command
