"""Engines by name, and the checks of whether one can run a configuration."""

import re
from functools import partial

from pipeline import formatting
from pipeline.engines.base import Engine, RunConfig
from pipeline.engines.openvino import OpenVinoEngine
from pipeline.engines.ort import OrtEngine
from pipeline.engines.pytorch import TorchEngine
from pipeline.engines.tensorrt.runner import TrtEngine
from pipeline.engines.torch_compile import CompiledTorchEngine
from pipeline.errors import BadInput
from pipeline.images.preprocessing import FLOAT32
from pipeline.precisions.registry import PRECISIONS
from pipeline.precisions.variants import OnnxVariant
from pipeline.system import plugins
from pipeline.system.devices import CPU

ENGINES: dict[str, type[Engine]] = {
    "torch": TorchEngine,
    "torch-compile": CompiledTorchEngine,
    "ort": OrtEngine,
    "openvino": OpenVinoEngine,
    "trt": TrtEngine,
}


def register_engine(name: str, engine: type[Engine]) -> None:
    """Add an engine, in this process and in the child processes that run it."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(f"The engine name '{name}' must be lower-case letters, digits, - and _.")
    if ENGINES.get(name, engine) is not engine:
        raise ValueError(f"There is already an engine named '{name}'.")
    plugins.share_with_children(partial(register_engine, name, engine), engine)
    ENGINES[name] = engine


def precisions_on(engine: str, device_kind: str) -> tuple[str, ...]:
    """Return the precisions that the engine lists for this kind of device, and those that list the engine."""
    own = ENGINES[engine].precisions.get(device_kind, ())
    added = [name for name, precision in PRECISIONS.items() if (engine, device_kind) in precision.runs_on]
    return tuple(dict.fromkeys([*own, *added]))


def onnx_variant(config: RunConfig) -> OnnxVariant:
    """Return the ONNX file that this configuration runs, or that its TensorRT engine is built from."""
    variant = OnnxVariant.of(config.precision, ENGINES[config.engine].target, config.input_type)
    return variant._replace(has_features=config.features > 0)


def require(config: RunConfig) -> None:
    """Raise Unavailable if this machine cannot run the configuration."""
    ENGINES[config.engine].require(config.device)
    require_hardware = PRECISIONS[config.precision].require_hardware
    if require_hardware:
        require_hardware(config.device)


def require_supported(config: RunConfig) -> None:
    reason = unsupported_reason(config)
    if reason:
        raise BadInput(reason)


def unsupported_reason(config: RunConfig) -> str | None:
    """Return why no machine can run this configuration, or None if some can."""
    engine = ENGINES[config.engine]
    if config.precision not in precisions_on(config.engine, config.device.kind):
        return _unsupported_precision(config)
    if config.streams > 1 and config.device.kind not in engine.stream_devices:
        return f"{config.engine} runs one stream on {config.device.kind}. Leave out --streams."
    if config.device == CPU and config.threads and config.streams > config.threads:
        return f"{config.streams} streams need as many threads. Raise --threads, or lower --streams."
    if config.nhwc and config.device.kind not in engine.nhwc_devices:
        return f"{config.engine} chooses its own layout on {config.device.kind}. Leave out --nhwc."
    if config.input_type != FLOAT32 and engine.reads == "weights":
        return f"{config.engine} takes only {FLOAT32} input. Leave out --input-type, or use --engine ort."
    return None


def _unsupported_precision(config: RunConfig) -> str:
    kind = config.device.kind
    supported = precisions_on(config.engine, kind)
    if supported:
        cause = f"{config.engine} runs only {formatting.series(supported, 'and')} on {kind}."
    else:
        cause = f"{config.engine} runs only on {formatting.series(ENGINES[config.engine].precisions, 'and')}."
    alternatives = [name for name in ENGINES if config.precision in precisions_on(name, kind)]
    if not alternatives:
        return cause
    return f"{cause} For {config.precision} on {kind}, use --engine {formatting.series(alternatives, 'or')}."
