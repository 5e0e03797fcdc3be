"""`pipe build`: a TensorRT engine for each precision and batch size."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import events, files
from pipeline.bundle.manifest import Provenance
from pipeline.engines.base import DEFAULT_BATCH_SIZE, allows_tf32
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.engines.tensorrt.builder import BuildSettings, PlanBuilder
from pipeline.errors import BadInput
from pipeline.images.preprocessing import FLOAT32
from pipeline.onnx_io.contract import OnnxVariant
from pipeline.system import environment
from pipeline.system.devices import CUDA, Device, nvidia_gpus, only_visible
from pipeline.system.worker import Worker
from stages.common.context import Job
from stages.common.exporter import Artifact, Exporter
from stages.export import require_files_for


def build(
    job: Job,
    precisions: Sequence[str] = (),
    batch_sizes: Sequence[int] = (),
    device: Device = CUDA,
    input_types: Sequence[str] = (),
) -> list[Artifact]:
    require_files_for([precision for precision in precisions if precision != "tf32"])
    if device.kind != "cuda":
        raise BadInput(f"TensorRT builds engines for CUDA, not for {device}. Leave out --device.")
    tensorrt_library.target(device)  # if it is to fail, it does so before the export
    exporter = Exporter(job)
    artifacts = [
        plan(exporter, precision, batch_size, device, input_type)
        for precision in exporter.resolve(precisions)
        for input_type in input_types or [FLOAT32]
        for batch_size in batch_sizes or [DEFAULT_BATCH_SIZE]
    ]
    job.remember_data()
    return artifacts


def plan(
    exporter: Exporter, precision: str, batch_size: int, device: Device, input_type: str = FLOAT32
) -> Artifact:
    """The plan for this machine that is tuned for `batch_size`, built first unless it is current."""
    target, form = tensorrt_library.target(device), OnnxVariant.of(precision, "tensorrt", input_type)
    name = f"engines/{OnnxVariant(precision, 'any', input_type)}-b{batch_size}-{target}.plan"

    def make() -> Artifact:
        source, on_gpu = exporter.onnx(form), bool(nvidia_gpus())
        settings = _settings(exporter, name, precision, batch_size)
        bound = tensorrt_library.binding(device) | asdict(settings)

        def write(temporary: Path) -> dict[str, Any]:
            events.begin(activity := f"Building the {precision} TensorRT engine")
            timings, env = (
                files.cache_folder("tensorrt", f"{target}.cache"),
                only_visible(device) if on_gpu else None,
            )
            with Worker(PlanBuilder, on_gpu, timings, env=env) as builder:
                tensors = builder.call("build", source.path, temporary, settings, activity)
            judged = {key: value for key, value in source.details.items() if key == "int8"}
            return bound | {"tensors": tensors} | judged

        made_from = Provenance(
            {form.file: source.sha256}, bound, environment.versions(tensorrt_library.require())
        )
        return exporter.provide(name, precision, target, made_from, write)

    return exporter.once(name, make)


def _settings(exporter: Exporter, name: str, precision: str, batch_size: int) -> BuildSettings:
    """A flag that is left out means what it did when this plan was last built."""
    record, make = exporter.bundle.manifest.files.get(name), exporter.job.inputs.make
    before = record.made_from.settings if record else {}
    named = {"workspace_mib": make.workspace_mib, "optimization_level": make.optimization_level}
    chosen = {key: before.get(key) if value is None else value for key, value in named.items()}
    return BuildSettings(
        batch_size,
        allows_tf32(precision),
        **{key: value for key, value in chosen.items() if value is not None},
    )
