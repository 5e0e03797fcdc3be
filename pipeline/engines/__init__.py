"""Engines by name."""

from pipeline.engines.base import DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE, Engine, Setting
from pipeline.engines.ort import OrtEngine
from pipeline.engines.pytorch import TorchEngine
from pipeline.engines.trt import TrtEngine

__all__ = ["DEFAULT_BATCH_SIZE", "ENGINES", "MAX_BATCH_SIZE", "Engine", "Setting", "objection"]

ENGINES: dict[str, type[Engine]] = {"torch": TorchEngine, "ort": OrtEngine, "trt": TrtEngine}


def objection(setting: Setting) -> str | None:
    """Why this setting makes no sense on any machine, if it does not."""
    kind, offered = setting.device.kind, ENGINES[setting.engine].precisions
    if setting.precision in offered.get(kind, ()):
        return None
    if kind in offered:
        cause = f"{setting.engine} runs only {' and '.join(offered[kind])} on {kind}."
    else:
        cause = f"{setting.engine} runs only on {' and '.join(offered)}."
    able = [name for name, engine in ENGINES.items() if setting.precision in engine.precisions.get(kind, ())]
    return cause + (f" For {setting.precision} on {kind}, use --engine {' or '.join(able)}." if able else "")
