"""A folder that labels images with nothing but Pillow, NumPy and one engine."""

from pathlib import Path

from pipeline.engines.registry import ENGINES
from stages.pack.choice import Choice
from stages.pack.folder import Contents

SCRIPT = Path(__file__).with_name("templates") / "predict.py"


def contents(choice: Choice, labels: str) -> Contents:
    engine_requirements = ENGINES[choice.config.engine].pack_requirements(choice.config)
    requirements = ["numpy>=2.0", "pillow>=11.3", *engine_requirements]
    return {
        "model.onnx": choice.onnx.path,
        "labels.txt": labels,
        "predict.py": SCRIPT,
        "requirements.txt": "".join(f"{line}\n" for line in requirements),
    }
