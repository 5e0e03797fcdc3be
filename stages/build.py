"""`pipe build`: a TensorRT engine for each precision and batch size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline import environment, events, tensorrt_library
from pipeline.bundle import Recipe
from pipeline.convert.contract import Form
from pipeline.convert.to_tensorrt import PlanBuilder
from pipeline.devices import CUDA, Device, nvidia_gpus, only_visible
from pipeline.engines import DEFAULT_BATCH_SIZE, ENGINES, Setting
from pipeline.errors import BadInput, Unavailable
from pipeline.worker import Worker
from stages.export import Artifact, Exporter
from stages.job import Job


def build(
    job: Job, precisions: Sequence[str] = (), batch_sizes: Sequence[int] = (), device: Device = CUDA
) -> list[Artifact]:
    if device.kind != "cuda":
        raise BadInput(f"TensorRT builds engines for CUDA, not for {device}. Leave out --device.")
    tensorrt_library.target(device)  # if it is to fail, it does so before the export
    exporter = Exporter(job)
    artifacts = [
        plan(exporter, precision, batch_size, device)
        for precision in exporter.resolve(precisions)
        for batch_size in batch_sizes or [DEFAULT_BATCH_SIZE]
    ]
    job.remember_data()
    return artifacts


def plan(exporter: Exporter, precision: str, batch_size: int, device: Device) -> Artifact:
    """The plan for this machine that is tuned for `batch_size`, built first unless it is current."""
    target = tensorrt_library.target(device)
    form, name = Form.of(precision, "tensorrt"), f"engines/{precision}-b{batch_size}-{target}.plan"

    def make() -> Artifact:
        source, on_gpu = exporter.onnx(form), bool(nvidia_gpus())

        def write(draft: Path) -> dict[str, Any]:
            events.begin(f"Building the {precision} TensorRT engine")
            with Worker(PlanBuilder, env=only_visible(device) if on_gpu else None) as builder:
                tensors = builder.call("build", source.path, draft, batch_size, on_gpu)
            return {"tensors": tensors, "batch_size": batch_size}

        settings = {"target": target, "batch_size": batch_size, "tf32": False}
        recipe = Recipe(
            {form.file: source.sha256}, settings, environment.versions(tensorrt_library.require())
        )
        return exporter.provide(name, precision, target, recipe, write)

    return exporter.once(name, make)


def artifact_for(exporter: Exporter, setting: Setting) -> Artifact:
    """The file that an engine runs, made if need be. Raises Unavailable if it cannot run here."""
    engine = ENGINES[setting.engine]
    if engine.reads == "plan":
        built = plan(exporter, setting.precision, setting.batch_size, setting.device)
        if not nvidia_gpus():
            raise Unavailable(
                "The TensorRT engine is built, but needs an NVIDIA GPU to run. Copy the bundle to a machine "
                "that has one, or use --engine ort."
            )
        engine.require(setting.device)
        return built
    engine.require(setting.device)
    return exporter.weights if engine.reads == "weights" else exporter.onnx(Form.of(setting.precision, "cpu"))
