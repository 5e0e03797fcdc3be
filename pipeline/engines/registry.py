"""Engines by name."""

import os
import sys

from pipeline.engines.base import Engine, RunConfig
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


def require(config: RunConfig) -> None:
    """Raise Unavailable where a look at the machine shows that this setting cannot run."""
    ENGINES[config.engine].require(config.device)
    if config.precision == "bf16" and config.device.kind == "cpu" and not environment.has_bf16():
        cause = "This CPU has no" if sys.platform == "linux" else "Only on Linux can pipe tell that a CPU has"
        raise Unavailable(f"{cause} bf16 instructions. Use --precision fp32 or int8.")
    if config.precision in ("bf16", "tf32") and config.device.kind == "cuda":
        gpu = nvidia_gpus()[config.device.index]
        if float(gpu.compute_capability) < _AMPERE:
            raise Unavailable(f"{gpu.name} has no {config.precision} instructions. Use --precision fp16.")
        if config.precision == "tf32" and os.environ.get(TF32_OVERRIDE) == "0":
            raise Unavailable(f"{TF32_OVERRIDE}=0 turns TF32 off. Unset it, or use --precision fp32.")


def unsupported_reason(config: RunConfig) -> str | None:
    """Why this setting makes no sense on any machine, if it does not."""
    engine = ENGINES[config.engine]
    if reason := _wrong_precision(config):
        return reason
    if config.streams > 1 and config.device.kind not in engine.has_streams:
        return f"{config.engine} runs one stream on {config.device.kind}. Leave out --streams."
    if config.threads and config.streams > config.threads:
        return f"{config.streams} streams need as many threads. Raise --threads, or lower --streams."
    if config.input_type != FLOAT32 and engine.reads == "weights":
        return f"{config.engine} takes only {FLOAT32} input. Leave out --input-type, or use --engine ort."
    return None


def _wrong_precision(config: RunConfig) -> str | None:
    kind, offered = config.device.kind, ENGINES[config.engine].precisions
    if config.precision in offered.get(kind, ()):
        return None
    if kind in offered:
        cause = f"{config.engine} runs only {' and '.join(offered[kind])} on {kind}."
    else:
        cause = f"{config.engine} runs only on {' and '.join(offered)}."
    able = [name for name, engine in ENGINES.items() if config.precision in engine.precisions.get(kind, ())]
    return cause + (f" For {config.precision} on {kind}, use --engine {' or '.join(able)}." if able else "")
