"""Builds a TensorRT plan from an ONNX file.

The network is strongly typed, so the file sets the precision, and TensorRT 10, 11 and RTX share this code.
"""

from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import events, files
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import OutOfMemory, PipeError, is_out_of_memory

DEFAULT_OPTIMIZATION_LEVEL = 3


@dataclass(frozen=True)
class BuildSettings:
    batch_size: int
    """The plan is tuned for it, and takes any batch up to it."""
    tf32: bool = False
    workspace_mib: int | None = None
    """None lets a layer use all of the GPU's memory."""
    optimization_level: int = DEFAULT_OPTIMIZATION_LEVEL


class PlanBuilder:
    """Run this in a Worker: TensorRT's builder is native code that can crash, and it never frees memory."""

    def __init__(self, on_gpu: bool = False, timing_cache: Path | None = None) -> None:
        self._trt, self._logger = tensorrt_library.load()
        self._on_gpu = on_gpu
        self._timing_cache = timing_cache

    def build(
        self, source: Path, destination: Path, settings: BuildSettings, activity: str = "Building"
    ) -> list[dict[str, Any]]:
        """Write the plan, and return its inputs and outputs."""
        self._logger.errors.clear()
        builder = self._trt.Builder(self._logger)
        strongly_typed = getattr(self._trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
        parser = self._trt.OnnxParser(network, self._logger)  # it owns the weights until the build ends
        # An empty file parses without error, and has no input.
        if not parser.parse_from_file(str(source)) or network.num_inputs != 1:
            cause = (
                _describe_parser_error(parser.get_error(0))
                if parser.num_errors
                else "it does not have one input"
            )
            raise PipeError(f"TensorRT cannot read {source.name}: {cause}. Use --engine ort for this model.")

        config = self._builder_config(builder, settings)
        images = network.get_input(0)
        profile = builder.create_optimization_profile()
        image_shape = tuple(images.shape)[1:]
        smallest = (1, *image_shape)
        largest = (settings.batch_size, *image_shape)
        profile.set_shape(images.name, smallest, largest, largest)
        config.add_optimization_profile(profile)
        # These references keep both objects alive until the build ends.
        monitor = _progress_monitor(self._trt, activity)
        timings = self._load_timing_cache(config)
        config.progress_monitor = monitor

        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise self._build_error(source, settings, config)
        destination.write_bytes(memoryview(plan))
        self._save_timing_cache(timings)
        # The tensors are read from the network, because a plan cannot be deserialized without a GPU.
        tensors = [images, *map(network.get_output, range(network.num_outputs))]
        return [
            {"name": tensor.name, "shape": list(tensor.shape), "dtype": tensor.dtype.name}
            for tensor in tensors
        ]

    def _builder_config(self, builder: Any, settings: BuildSettings) -> Any:
        trt = self._trt
        config = builder.create_builder_config()
        if settings.tf32:
            config.set_flag(trt.BuilderFlag.TF32)
        else:
            config.clear_flag(trt.BuilderFlag.TF32)
        config.builder_optimization_level = settings.optimization_level
        if settings.workspace_mib is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mib << 20)
        if self._is_rtx_on_gpu(config):  # RTX's default targets leave out Turing
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        return config

    def _is_rtx_on_gpu(self, config: Any) -> bool:
        return self._on_gpu and hasattr(config, "set_compute_capability")

    def _load_timing_cache(self, config: Any) -> Any:
        """Load the kernel timings of earlier builds. A damaged or incompatible cache is discarded."""
        if self._timing_cache is None or not hasattr(config, "create_timing_cache"):
            return None
        stored = b""
        with suppress(OSError):
            stored = self._timing_cache.read_bytes()
        for content in (stored, b""):
            timings = config.create_timing_cache(content)
            if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
                self._logger.errors.clear()
                return timings
        self._logger.errors.clear()
        return None

    def _save_timing_cache(self, timings: Any) -> None:
        if self._timing_cache is None or timings is None:
            return
        content = timings.serialize()
        if content is not None:
            with suppress(OSError):  # the cache only saves time
                files.write_bytes(self._timing_cache, memoryview(content))

    def _build_error(self, source: Path, settings: BuildSettings, config: Any) -> PipeError:
        cause = f"TensorRT could not build {source.name}: {self._logger.cause()}."
        if any(map(is_out_of_memory, self._logger.errors)):
            return OutOfMemory(f"{cause} Try a smaller --batch-size or --workspace.")
        if self._is_rtx_on_gpu(config):
            return PipeError(
                f"{cause} Try another --precision. On a data-centre GPU, run `pip install tensorrt`."
            )
        remedy = "a larger --workspace" if settings.workspace_mib is not None else "a smaller --batch-size"
        return PipeError(f"{cause} Try {remedy}, or another --precision.")


def _progress_monitor(trt: Any, activity: str) -> Any:
    """Return a monitor that reports the outermost phase with several steps. Any thread may call it."""
    context = copy_context()

    class ProgressMonitor(trt.IProgressMonitor):
        phase: str | None = None
        steps = 0
        done = 0

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if self.phase is None and num_steps > 1:
                self.steps = num_steps
                self.phase = phase_name

        def step_complete(self, phase_name: str, step: int) -> bool:
            if self.phase is None:
                return True
            if phase_name == self.phase:
                self.done = step + 1
            # A nested phase's step does not move the bar, but shows that the build is alive.
            progress = events.Progress(activity, self.done, self.steps, figures=phase_name)
            context.copy().run(events.emit, progress)
            return True

        def phase_finish(self, phase_name: str) -> None:
            if phase_name == self.phase:
                self.phase = None
                self.done = 0

    return ProgressMonitor()


def _describe_parser_error(error: Any) -> str:
    node = f"node {error.node_name()} ({error.node_operator()}): " if error.node_name() else ""
    return node + " ".join(error.desc().split()).rstrip(".")
