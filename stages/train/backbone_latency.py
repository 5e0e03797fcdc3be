"""Times each backbone on one image, in the engine that runs it fastest."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from pipeline import events
from pipeline.convert.to_onnx import to_onnx
from pipeline.engines import openvino
from pipeline.errors import PipeError
from pipeline.measure import clock
from pipeline.measure.interleave import interleaved
from pipeline.onnx_io import ort_session
from pipeline.system import environment
from pipeline.system.devices import CPU, Device
from stages.train.model_init import ModelInit

_ROUNDS = 7
_ROUND = clock.Duration(calls=4, seconds=0.1)


class Latency(NamedTuple):
    ms: float
    engine: str


def timing_device(training_device: torch.device) -> Device:
    """Return the training device if ONNX Runtime starts on it, or else the CPU. The table says which."""
    device = Device(training_device.type, training_device.index or 0)
    return device if device == CPU or not ort_session.start_failure(device) else CPU


def measure(inits: list[ModelInit], device: Device, threads: int) -> list[Latency]:
    """Return each model's lowest median. Each engine favours some kind of model, so one would be unfair."""
    runs = {}
    for index, init in enumerate(events.track(inits, "Exporting backbones to time them", len(inits))):
        for engine, run in _runs_by_engine(init, device, threads).items():
            runs[index, engine] = run

    durations: dict[tuple[int, str], list[float]] = defaultdict(list)
    for _, key in interleaved(list(runs), _ROUNDS, "Timing backbones"):
        durations[key] += clock.time_calls(runs[key], _ROUND)[1:]  # the first call refills the caches

    latencies: list[list[Latency]] = [[] for _ in inits]
    for (index, engine), seconds in durations.items():
        latencies[index].append(Latency(clock.percentiles_ms(seconds)["p50"], engine))
    return [min(of_model) for of_model in latencies]


def _runs_by_engine(init: ModelInit, device: Device, threads: int) -> dict[str, Callable[[], object]]:
    content = to_onnx(init.model, init.manifest.preprocess).SerializeToString()
    image = np.zeros((1, *init.manifest.preprocess.shape), np.float32)
    session = ort_session.open_session(content, device, threads=threads, fixed_batch=1)
    runs: dict[str, Callable[[], object]] = {"ort": partial(ort_session.run_batches, session, [image])}
    if device == CPU and environment.version("openvino"):
        properties = openvino.run_properties("fp32", streams=1, threads_per_stream=threads)
        try:
            runs["openvino"] = partial(openvino.compile_for_shape(content, image.shape, properties), image)
        except PipeError:
            events.note(f"OpenVINO cannot run {init.manifest.architecture.name}, so only ort times it.")
    return runs
