"""Engines by name."""

import os
import sys

from pipeline.engines.base import Engine, Setting
from pipeline.engines.openvino import OpenVinoEngine
from pipeline.engines.ort import OrtEngine
from pipeline.engines.pytorch import TorchEngine
from pipeline.engines.tensorrt.runner import TrtEngine
from pipeline.engines.torch_compile import CompiledTorchEngine
from pipeline.errors import Unavailable
from pipeline.images.preprocessing import FLOAT32
from pipeline.system import environment
from pipeline.system.devices import TF32_OVERRIDE, nvidia_gpus

ENGINES: dict[str, type[Engine]] = {
    "torch": TorchEngine,
    "torch-compile": CompiledTorchEngine,
    "ort": OrtEngine,
    "openvino": OpenVinoEngine,
    "trt": TrtEngine,
}
_AMPERE = 8.0


def require(setting: Setting) -> None:
    """Raise Unavailable where a look at the machine shows that this setting cannot run."""
    ENGINES[setting.engine].require(setting.device)
    if setting.precision == "bf16" and setting.device.kind == "cpu" and not environment.has_bf16():
        cause = "This CPU has no" if sys.platform == "linux" else "Only on Linux can pipe tell that a CPU has"
        raise Unavailable(f"{cause} bf16 instructions. Use --precision fp32 or int8.")
    if setting.precision in ("bf16", "tf32") and setting.device.kind == "cuda":
        gpu = nvidia_gpus()[setting.device.index]
        if float(gpu.compute_capability) < _AMPERE:
            raise Unavailable(f"{gpu.name} has no {setting.precision} instructions. Use --precision fp16.")
        if setting.precision == "tf32" and os.environ.get(TF32_OVERRIDE) == "0":
            raise Unavailable(f"{TF32_OVERRIDE}=0 turns TF32 off. Unset it, or use --precision fp32.")


def objection(setting: Setting) -> str | None:
    """Why this setting makes no sense on any machine, if it does not."""
    engine = ENGINES[setting.engine]
    if reason := _wrong_precision(setting):
        return reason
    if setting.streams > 1 and setting.device.kind not in engine.has_streams:
        return f"{setting.engine} runs one stream on {setting.device.kind}. Leave out --streams."
    if setting.threads and setting.streams > setting.threads:
        return f"{setting.streams} streams need as many threads. Raise --threads, or lower --streams."
    if setting.input_type != FLOAT32 and engine.reads == "weights":
        return f"{setting.engine} takes only {FLOAT32} input. Leave out --input-type, or use --engine ort."
    return None


def _wrong_precision(setting: Setting) -> str | None:
    kind, offered = setting.device.kind, ENGINES[setting.engine].precisions
    if setting.precision in offered.get(kind, ()):
        return None
    if kind in offered:
        cause = f"{setting.engine} runs only {' and '.join(offered[kind])} on {kind}."
    else:
        cause = f"{setting.engine} runs only on {' and '.join(offered)}."
    able = [name for name, engine in ENGINES.items() if setting.precision in engine.precisions.get(kind, ())]
    return cause + (f" For {setting.precision} on {kind}, use --engine {' or '.join(able)}." if able else "")
