"""Which rows a benchmark has."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipeline import events
from pipeline.engines.base import DEFAULT_BATCH_SIZE, PRECISIONS, RunConfig
from pipeline.engines.registry import ENGINES, unsupported_reason
from pipeline.errors import Unavailable
from pipeline.images.preprocessing import FLOAT32
from pipeline.system import environment
from pipeline.system.devices import CPU, CUDA, DEVICES, Device
from stages.common.options import AUTO, RunOptions, device_for


@dataclass(frozen=True)
class Candidate:
    config: RunConfig
    demanded: bool
    """Its engine, its device, bf16 or tf32 was asked for by name, so it is an error if it cannot run."""


def candidates(options: RunOptions, *, everything: bool, with_int8: bool) -> list[Candidate]:
    """What was named, crossed with what matters on this machine for whatever was not."""
    found: dict[RunConfig, Candidate] = {}
    for engine, device, demanded in _places(options, everything):
        precisions = options.precisions or [
            precision
            for precision in ENGINES[engine].precisions.get(device.kind, PRECISIONS[:1])
            if (everything or _matters(RunConfig(engine, device, precision)))
            and (with_int8 or precision != "int8")
        ]
        shapes = (
            options.batch_sizes or [DEFAULT_BATCH_SIZE],
            options.threads or [None],
            options.streams or [1],
            options.input_types or [FLOAT32],
            (device.kind == "cuda" and options.cuda_graphs) or [True],
        )
        for config in itertools.starmap(
            RunConfig, itertools.product([engine], [device], precisions, *shapes)
        ):
            demanded_here = demanded or (config.precision in ("bf16", "tf32") and bool(options.precisions))
            found[config] = Candidate(config, demanded_here)
    # A senseless row is shown if its engine was named, or if there would be nothing else to show.
    sensible = [each for each in found.values() if options.engines or not unsupported_reason(each.config)]
    if not sensible and not options.devices:  # such as int8 beside a GPU that has no TensorRT
        return candidates(replace(options, devices=(str(CPU),)), everything=everything, with_int8=with_int8)
    return sensible or list(found.values())


def reference_for(settings: list[RunConfig], engine: str) -> RunConfig:
    """In fp32: on the GPU where the other rows use one and this engine can, and else on the CPU."""
    gpu = next((config.device for config in settings if config.device.kind == "cuda"), None)
    device = gpu if gpu and ENGINES[engine].best_device() == CUDA else CPU
    return RunConfig(engine, device, "fp32", settings[0].batch_size, settings[0].threads)


def _matters(config: RunConfig) -> bool:
    kind = config.device.kind
    is_emulated = (kind, config.precision) == ("cpu", "bf16") and not environment.has_bf16()
    return not is_emulated and (kind, config.precision) not in ENGINES[config.engine].unusual


def _engines(options: RunOptions, everything: bool) -> list[str]:
    if options.engines or everything:
        return list(options.engines or ENGINES)
    usual = [name for name, engine in ENGINES.items() if engine.by_default]
    on_gpu = [name for name in usual if set(ENGINES[name].precisions) != {"cpu"}]
    # Beside a GPU, an engine that has only the CPU is no contender.
    return on_gpu if set(options.devices) <= {AUTO} and device_for("ort", AUTO) != CPU else usual


def _places(options: RunOptions, everything: bool) -> Iterator[tuple[str, Device, bool]]:
    for engine in _engines(options, everything):
        if everything and not options.devices:
            kinds = ENGINES[engine].precisions
            for device in (device for device in DEVICES if device.kind in kinds):
                yield engine, device, bool(options.engines) and device == device_for(engine, AUTO)
            continue
        for name in options.devices or [AUTO]:
            device = device_for(engine, name)
            cause = _why_not(engine, device)
            # --device cuda asks for CUDA, not for every engine that could use it.
            device_fails = name != AUTO and all(_why_not(other, device) for other in ENGINES)
            if options.engines or device_fails or not cause:
                yield engine, device, bool(options.engines) or name != AUTO
            elif device.kind in ENGINES[engine].precisions:
                events.note(f"Left out {engine}: {cause}")


def _why_not(engine: str, device: Device) -> str | None:
    try:
        ENGINES[engine].require(device)
    except Unavailable as error:
        return str(error)
    return None
