"""A folder that labels images with nothing but Pillow, NumPy and one engine."""

from pathlib import Path
from typing import Any

from pipeline.engines import openvino
from pipeline.engines.base import RunConfig, allows_tf32
from pipeline.onnx_io import ort_providers
from stages.pack.choice import Choice
from stages.pack.folder import Contents

SCRIPT = Path(__file__).with_name("templates") / "predict.py"
_RUNTIMES = {"cpu": "onnxruntime", "cuda": "onnxruntime-gpu[cuda,cudnn]", "dml": "onnxruntime-directml"}


def contents(choice: Choice, labels: str) -> Contents:
    return {
        "model.onnx": choice.onnx.path,
        "labels.txt": labels,
        "predict.py": SCRIPT,
        "requirements.txt": "".join(f"{line}\n" for line in _requirements(choice.config)),
    }


def engine_fields(config: RunConfig) -> dict[str, Any]:
    """What the script needs in order to compute as pipe did."""
    if config.engine == "openvino":
        return {"engine_options": openvino.arithmetic(config.precision)}
    options = {"use_tf32": str(int(allows_tf32(config.precision)))} if config.device.kind == "cuda" else {}
    return {"provider": ort_providers.NAMES[config.device.kind], "engine_options": options}


def _requirements(config: RunConfig) -> list[str]:
    if config.engine == "openvino":
        # Only from this version on can its telemetry be switched off from the environment.
        engine = ["openvino>=2025.4", "openvino-telemetry>=2026.5"]
    else:
        engine = [f"{_RUNTIMES[config.device.kind]}>=1.23"]
    return ["numpy>=2.0", "pillow>=11.3", *engine]
