"""`pipe profile`: the time and memory of each operator, in an engine's inference or in a training step."""

import cProfile
import marshal
import pstats
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline import events, files
from pipeline.bundle.workspace import note_if_cascade
from pipeline.data.dataset import DatasetSplits
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, unsupported_reason
from pipeline.errors import BadInput, Unavailable
from pipeline.feeds.registry import default_feed
from pipeline.measure import clock
from pipeline.measure.clock import Duration
from pipeline.profiling.records import Operator, Profile
from pipeline.runtime.session import EngineSession, SessionSpec, start_session
from pipeline.system.devices import Device
from stages.common import outputs
from stages.common.context import Context
from stages.profile.options import ProfileOptions
from stages.train import TrainOptions
from stages.train.launch import launch

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup


Mark = Callable[[str], AbstractContextManager[object]]
"""Opens a named range for a profiler."""
Run = Callable[[int], int]
"""Runs at least this many batches or steps, and returns how many it ran."""


@dataclass(frozen=True)
class PythonFunction:
    """cProfile's figures for one function, per run."""

    name: str
    calls: float
    own_ms: float
    total_ms: float


@dataclass(frozen=True)
class Profiled:
    workload: dict[str, Any]
    run_ms: float
    """The wall-clock time of one run, with no profiler."""
    operators: list[Operator] = field(default_factory=list)
    trace: str | None = None
    functions: list[PythonFunction] | None = None
    python_stats: str | None = None


def profile_inference(context: Context, config: RunConfig, options: ProfileOptions) -> Profiled:
    reason = unsupported_reason(config)
    if reason:
        raise BadInput(reason)
    if config.streams > 1:
        raise BadInput("A profile follows one stream. Leave out --streams.")
    _require_cuda_for_nsight(options, config.device)
    _note_limits(config, options)
    note_if_cascade(context.bundle)
    # A CUDA graph is one launch, in which no profiler can tell the layers apart.
    config = replace(config, profiled=not options.nsight, cuda_graphs=False)
    images = context.data.test_set_or_fake.sample(config.batch_size)
    feed = next(iter(context.data_options.feeds), default_feed())
    spec = SessionSpec(context.bundle.path, config, context.artifacts.for_config(config).path, feed, images)
    events.begin(f"Profiling {config}")
    with start_session(spec) as worker:
        return worker.call(_profile_session, options)


def profile_training(training: TrainOptions, options: ProfileOptions) -> Profiled | None:
    _require_cuda_for_nsight(options, training.device_of(0))
    return launch(partial(_profile_steps, options), training, isolate=True)


def _note_limits(config: RunConfig, options: ProfileOptions) -> None:
    if ENGINES[config.engine].reads != "weights" and options.detail.stacks:
        events.note(f"{config.engine} runs no Python, so it has no stacks.")
    if config.engine in ("trt", "openvino"):
        events.note(f"{config.engine} reports each layer's mean time, but no memory or shapes.")
    if config.engine == "ort" and config.device.kind != "cpu" and not options.nsight:
        events.warn(f"On {config.device}, ONNX Runtime times how long each node takes to launch, not to run.")


def _profile_session(session: EngineSession, options: ProfileOptions) -> Profiled:
    config = session.spec.config
    runner = session.streams.first_runner
    mark: Mark = _nvtx_range if options.nsight else nullcontext

    def run_with_feed(runs: int) -> int:
        session.label_and_discard(session.cycled_batches(runs * config.batch_size))
        return runs

    def run_engine(runs: int) -> int:
        for _ in range(runs):
            with mark("batch"):
                runner.run()
        return runs

    run_with_feed(1)  # puts real images in the engine's input buffer
    workload = {
        "architecture": session.bundle.manifest.architecture.name,
        "size": session.bundle.preprocess.size,
        "engine": config.engine,
        "precision": config.precision,
        "batch_size": config.batch_size,
        "device": str(config.device),
    }
    record = partial(runner.profile, options.detail)
    return _profile(workload, options, run=run_engine, run_with_feed=run_with_feed, record=record)


def _profile_steps(
    options: ProfileOptions, training: TrainOptions, data: DatasetSplits, group: "ProcessGroup"
) -> Profiled:
    from torch.profiler import record_function

    from pipeline.profiling import of_torch
    from pipeline.training import runtime
    from pipeline.training.loop import StepOptions
    from stages.bench_train import steps

    step_options = StepOptions(phase=_nvtx_range if options.nsight else of_torch.phase)
    stepper = steps.Stepper(training, data, group, training.feed, step_options)
    if not training.compile:
        of_torch.with_named_layers(stepper.setup.model, _nvtx_range if options.nsight else record_function)

    def record() -> Profile:
        on_gpu = group.device.type == "cuda"
        return of_torch.record(lambda: stepper.take(options.detail.runs), options.detail, on_gpu=on_gpu)

    events.begin("Profiling training steps")
    workload = steps.describe_workload(stepper.setup, group)
    with runtime.prepared(stepper.setup.threads):
        return _profile(workload, options, run=stepper.take, run_with_feed=stepper.take, record=record)


def _profile(
    workload: dict[str, Any],
    options: ProfileOptions,
    *,
    run: Run,
    run_with_feed: Run,
    record: Callable[[], Profile],
) -> Profiled:
    """Warm up, time `run`, then `record` the operators, and for --cprofile profile `run_with_feed`."""
    run(options.warmup)
    runs: list[int] = []
    with _nsight_capture_range() if options.nsight else nullcontext():
        (seconds,) = clock.time_calls(lambda: runs.append(run(options.detail.runs)), Duration(1))
    result = Profiled(workload, run_ms=1000 * seconds / runs[0])
    if not options.nsight:
        operators, trace = record()
        outputs.write_text(options.trace, trace)
        result = replace(result, operators=operators, trace=str(options.trace.absolute()))
    if options.cprofile:
        stats_path = options.trace.with_suffix(".prof").absolute()
        functions = _profile_python(run_with_feed, options.detail.runs, stats_path)
        result = replace(result, functions=functions, python_stats=str(stats_path))
    return result


def _profile_python(run: Run, runs: int, stats_path: Path) -> list[PythonFunction]:
    """Run under cProfile and save its statistics. Returns the functions, the slowest first."""
    profiler = cProfile.Profile()
    runs = profiler.runcall(run, runs)
    stats: dict[Any, Any] = pstats.Stats(profiler).stats  # type: ignore[attr-defined]
    files.write_bytes(stats_path, marshal.dumps(stats))
    functions = []
    for (file, line, name), (_, calls, own_seconds, total_seconds, _) in stats.items():
        short_path = "/".join(Path(file).parts[-2:])
        function = PythonFunction(
            name=f"{short_path}:{line} {name}" if line else name,  # a built-in has no line
            calls=calls / runs,
            own_ms=1000 * own_seconds / runs,
            total_ms=1000 * total_seconds / runs,
        )
        functions.append(function)
    return sorted(functions, key=lambda function: -function.own_ms)


def _require_cuda_for_nsight(options: ProfileOptions, device: Device) -> None:
    if options.nsight and device.kind != "cuda":
        raise Unavailable(f"--nsight marks work on an NVIDIA GPU, and this runs on {device}. Leave it out.")


def _nvtx_range(name: str) -> AbstractContextManager[object]:
    from torch.cuda import nvtx

    nvtx_range: AbstractContextManager[object] = nvtx.range("{}", name)
    return nvtx_range


def _nsight_capture_range() -> AbstractContextManager[object]:
    """Return the range that Nsight records with --capture-range=cudaProfilerApi."""
    from torch.cuda import profiler

    capture_range: AbstractContextManager[object] = profiler.profile()
    return capture_range
