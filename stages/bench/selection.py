"""Which configurations a benchmark runs: what the user named, crossed with the defaults for the rest."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from pipeline import events
from pipeline.engines.base import DEFAULT_BATCH_SIZE, RunConfig
from pipeline.engines.registry import ENGINES, precisions_on, unsupported_reason
from pipeline.errors import Unavailable
from pipeline.images.preprocessing import FLOAT32
from pipeline.precisions.registry import PRECISIONS
from pipeline.system.devices import CPU, CUDA, DEVICES, Device
from stages.common.options import AUTO, RunOptions, device_for


@dataclass(frozen=True)
class Selected:
    config: RunConfig
    is_required: bool
    """The user named its engine, its device or a hardware-dependent precision, so it must not be skipped."""


def select_configs(
    options: RunOptions, *, everything: bool, left_out: Collection[str] = ()
) -> list[Selected]:
    """Return the configurations to run. The precisions in `left_out` get none unless `options` names them."""
    selected: dict[RunConfig, Selected] = {}
    for engine, device, is_required in _engines_and_devices(options, everything):
        for precision in options.precisions or _default_precisions(engine, device, everything, left_out):
            needs_hardware = bool(options.precisions and PRECISIONS[precision].require_hardware)
            for config in _variations(RunConfig(engine, device, precision), options):
                selected[config] = Selected(config, is_required or needs_hardware)
    if options.engines:  # an unsupported combination is then shown as a skipped row
        return list(selected.values())
    supported = [choice for choice in selected.values() if not unsupported_reason(choice.config)]
    if not supported and not options.devices:  # for example, int8 on a machine with a GPU but no TensorRT
        return select_configs(replace(options, devices=(str(CPU),)), everything=everything, left_out=left_out)
    return supported or list(selected.values())  # if none can run, the skipped rows say why


def reference_for(configs: list[RunConfig], engine: str) -> RunConfig:
    """Return the fp32 baseline: on the GPU if the other rows use one and `engine` can, else on the CPU."""
    gpu = next((config.device for config in configs if config.device.kind == "cuda"), None)
    device = gpu if gpu and ENGINES[engine].best_device() == CUDA else CPU
    return RunConfig(engine, device, "fp32", configs[0].batch_size, configs[0].threads)


def _variations(config: RunConfig, options: RunOptions) -> Iterator[RunConfig]:
    """Yield `config` with each combination of the other options that apply to it."""
    graph_choices = options.cuda_graphs if config.device.kind == "cuda" else ()
    nhwc_choices = options.nhwc if config.device.kind in ENGINES[config.engine].nhwc_devices else ()
    for batch_size, threads, streams, input_type, cuda_graphs, nhwc in itertools.product(
        options.batch_sizes or [DEFAULT_BATCH_SIZE],
        options.threads or [None],
        options.streams or [1],
        options.input_types or [FLOAT32],
        graph_choices or [True],
        nhwc_choices or [False],
    ):
        yield replace(
            config,
            batch_size=batch_size,
            threads=threads,
            streams=streams,
            input_type=input_type,
            cuda_graphs=cuda_graphs,
            nhwc=nhwc,
        )


def _default_precisions(
    engine: str, device: Device, everything: bool, left_out: Collection[str]
) -> list[str]:
    # An engine that cannot use this device still gets an fp32 row, which is skipped and says why.
    supported = precisions_on(engine, device.kind) or ("fp32",)
    return [
        precision
        for precision in supported
        if precision not in left_out and (everything or _runs_by_default(engine, device, precision))
    ]


def _runs_by_default(engine: str, device: Device, precision: str) -> bool:
    if (device.kind, precision) in ENGINES[engine].only_on_request:
        return False
    require_hardware = PRECISIONS[precision].require_hardware
    if require_hardware is None:
        return True
    try:
        require_hardware(device)
    except Unavailable:
        return False
    return True


def _engines(options: RunOptions, everything: bool) -> list[str]:
    if options.engines or everything:
        return list(options.engines or ENGINES)
    defaults = [name for name, engine in ENGINES.items() if engine.by_default]
    device_is_automatic = all(name == AUTO for name in options.devices)
    uses_gpu = device_is_automatic and device_for("ort", AUTO) != CPU
    if uses_gpu:  # an engine that runs only on the CPU cannot win then
        return [name for name in defaults if _device_kinds(name) != {"cpu"}]
    return defaults


def _device_kinds(engine: str) -> set[str]:
    """Return the kinds of device that the engine supports, which are the keys of its table of precisions."""
    return set(ENGINES[engine].precisions)


def _engines_and_devices(options: RunOptions, everything: bool) -> Iterator[tuple[str, Device, bool]]:
    """Yield each engine and device to run, and whether it is an error if that pair cannot run."""
    engines_are_named = bool(options.engines)
    for engine in _engines(options, everything):
        device_kinds = _device_kinds(engine)
        if everything and not options.devices:
            for device in DEVICES:
                if device.kind in device_kinds:
                    is_required = engines_are_named and device == device_for(engine, AUTO)
                    yield engine, device, is_required
            continue
        for name in options.devices or [AUTO]:
            device = device_for(engine, name)
            device_is_named = name != AUTO
            reason = _unavailable_reason(engine, device)
            # --device cuda needs some engine to run on CUDA, and not every engine.
            no_engine_can = device_is_named and all(_unavailable_reason(other, device) for other in ENGINES)
            if reason is None or engines_are_named or no_engine_can:
                yield engine, device, engines_are_named or device_is_named
            elif device.kind in device_kinds:
                events.note(f"Left out {engine}: {reason}")


def _unavailable_reason(engine: str, device: Device) -> str | None:
    try:
        ENGINES[engine].require(device)
    except Unavailable as error:
        return str(error)
    return None
