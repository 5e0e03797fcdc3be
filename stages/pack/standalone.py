"""A standalone pack, which classifies images with only Pillow, NumPy and one engine."""

from pathlib import Path
from typing import Any

from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.errors import BadInput
from stages.pack.folder import Contents
from stages.pack.selection import PackedModel

SCRIPT = Path(__file__).with_name("templates") / "predict.py"
_SCRIPT_LIBRARIES = ("onnxruntime", "openvino")


def settings(config: RunConfig) -> dict[str, Any]:
    """Return the entries of pack.json with which predict.py opens the model."""
    engine = ENGINES[config.engine]
    if engine.library not in _SCRIPT_LIBRARIES:
        raise BadInput(
            f"A standalone pack runs only on {' or '.join(_SCRIPT_LIBRARIES)}, and the engine "
            f"{config.engine} declares neither as its `library`. Use --engine ort."
        )
    defaults = {"library": engine.library, "engine_options": {}}
    return defaults | engine.pack_settings(config)


def contents(model: PackedModel, labels: str) -> Contents:
    engine_requirements = ENGINES[model.config.engine].pack_requirements(model.config)
    requirements = ["numpy>=2.0", "pillow>=11.3", *engine_requirements]
    second_stage: Contents = {"original.onnx": model.second_stage.path} if model.second_stage else {}
    return {
        "model.onnx": model.content,
        **second_stage,
        "labels.txt": labels,
        "predict.py": SCRIPT,
        "requirements.txt": "".join(f"{line}\n" for line in requirements),
    }
