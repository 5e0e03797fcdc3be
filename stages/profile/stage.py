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
from stages.common.context import Context
from stages.profile.options import ProfileOptions
from stages.train import TrainOptions, launch

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup


Mark = Callable[[str], AbstractContextManager[object]]


@dataclass(frozen=True)
class Function:
    name: str
    calls: float
    own_ms: float
    total_ms: float


@dataclass(frozen=True)
class Profiled:
    workload: dict[str, Any]
    run_ms: float
    """One run by the wall clock, before any profiler starts."""
    operators: list[Operator] = field(default_factory=list)
    trace: str | None = None
    functions: list[Function] | None = None
    python_stats: str | None = None


def profile_inference(context: Context, config: RunConfig, options: ProfileOptions) -> Profiled:
    if reason := unsupported_reason(config) or (
        config.streams > 1 and "A profile follows one stream. Leave out --streams."
    ):
        raise BadInput(reason)
    _require_cuda_for(options, config.device)
    if ENGINES[config.engine].reads != "weights" and options.detail.stacks:
        events.note(f"{config.engine} runs no Python, so it has no stacks.")
    if config.engine in ("trt", "openvino"):
        events.note(f"{config.engine} tells each layer's mean time, but no memory or shapes.")
    if config.engine == "ort" and config.device.kind != "cpu" and not options.nsight:
        events.warn(f"On {config.device}, ONNX Runtime times how long each node takes to launch, not to run.")
    # A graph is one launch, in which no profiler can tell the layers apart.
    config = replace(config, profiled=not options.nsight, cuda_graphs=False)
    images = context.data.test_set_or_fake.sample(config.batch_size)
    feed = next(iter(context.data_options.feeds), default_feed())
    spec = SessionSpec(context.bundle.path, config, context.artifacts.for_config(config).path, feed, images)
    events.begin(f"Profiling {config}")
    with start_session(spec) as worker:
        return worker.call(_inference, options)


def profile_training(training: TrainOptions, options: ProfileOptions) -> Profiled | None:
    _require_cuda_for(options, training.device_of(0))
    return launch.anywhere(partial(_training, options), training)


def _inference(session: EngineSession, options: ProfileOptions) -> Profiled:
    config = session.spec.config
    runner = session.streams.first_runner

    def from_files(runs: int) -> int:
        session.label_and_discard(session.cycled_batches(runs * config.batch_size))
        return runs

    def in_place(runs: int) -> int:
        for _ in range(runs):
            with _mark_for(options)("batch"):
                runner.run()
        return runs

    from_files(1)
    workload = {
        "architecture": session.bundle.manifest.architecture.name,
        "size": session.bundle.preprocess.size,
        "engine": config.engine,
        "precision": config.precision,
        "batch_size": config.batch_size,
        "device": str(config.device),
    }
    return _profiled(workload, in_place, lambda: runner.profile(options.detail), from_files, options)


def _training(
    options: ProfileOptions, training: TrainOptions, data: DatasetSplits, team: "ProcessGroup"
) -> Profiled:
    from pipeline.profiling import of_torch
    from pipeline.training import runtime
    from pipeline.training.loop import StepOptions
    from stages.bench_train import steps

    manner = StepOptions(phase=_mark_for(options) if options.nsight else of_torch.phase)
    stepper = steps.Stepper(training, data, team, training.feed, manner)
    if not training.compile:
        of_torch.with_named_layers(stepper.plan.model, *[_mark_for(options)] * options.nsight)
    events.begin("Profiling training steps")
    with runtime.prepared(stepper.plan.threads):
        record = partial(
            of_torch.record,
            lambda: stepper.take(options.detail.runs),
            options.detail,
            on_gpu=team.device.type == "cuda",
        )
        return _profiled(steps.describe(stepper.plan, team), stepper.take, record, stepper.take, options)


def _profiled(
    workload: dict[str, Any],
    take: Callable[[int], int],
    record: Callable[[], Profile],
    take_all: Callable[[int], int],
    options: ProfileOptions,
) -> Profiled:
    """`take` makes runs and counts them, and `take_all` does so with the feed."""
    take(options.warmup)
    counts: list[int] = []
    with _watched_from_outside() if options.nsight else nullcontext():
        (seconds,) = clock.time_calls(lambda: counts.append(take(options.detail.runs)), Duration(1))
    found = Profiled(workload, 1000 * seconds / counts[0])
    if not options.nsight:
        operators, trace = record()
        files.write_bytes(options.trace, trace.encode())
        found = replace(found, operators=operators, trace=str(options.trace.absolute()))
    if options.cprofile:
        runs = (python := cProfile.Profile()).runcall(take_all, options.detail.runs)
        table: dict[Any, Any] = pstats.Stats(python).stats  # type: ignore[attr-defined]
        files.write_bytes(path := options.trace.with_suffix(".prof").absolute(), marshal.dumps(table))
        functions = [
            Function(
                f"{'/'.join(Path(file).parts[-2:])}:{line} {name}" if line else name,
                calls / runs,
                1000 * own / runs,
                1000 * total / runs,
            )
            for (file, line, name), (_, calls, own, total, _) in table.items()
        ]
        found = replace(
            found, functions=sorted(functions, key=lambda each: -each.own_ms), python_stats=str(path)
        )
    return found


def _require_cuda_for(options: ProfileOptions, device: Device) -> None:
    if options.nsight and device.kind != "cuda":
        raise Unavailable(f"--nsight marks work on an NVIDIA GPU, and this runs on {device}. Leave it out.")


def _mark_for(options: ProfileOptions) -> Mark:
    if not options.nsight:
        return nullcontext
    from torch.cuda import nvtx

    return lambda name: nvtx.range("{}", name)


def _watched_from_outside() -> AbstractContextManager[object]:
    """Nsight's --capture-range=cudaProfilerApi records just this."""
    from torch.cuda import profiler

    watched: AbstractContextManager[object] = profiler.profile()
    return watched
