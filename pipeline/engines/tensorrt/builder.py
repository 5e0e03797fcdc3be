"""ONNX to a TensorRT plan. One path serves TensorRT 10, 11 and RTX: the graph carries the precision."""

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
    """Meant to live in a Worker: the builder is native code that can crash, and it keeps its memory."""

    def __init__(self, on_gpu: bool = False, timing_cache: Path | None = None) -> None:
        self._trt, self._logger = tensorrt_library.load()
        self._on_gpu, self._timing_cache = on_gpu, timing_cache

    def build(
        self, source: Path, destination: Path, settings: BuildSettings, activity: str = "Building"
    ) -> list[dict[str, Any]]:
        """Write the plan, and return its inputs and outputs."""
        self._logger.errors.clear()
        builder = self._trt.Builder(self._logger)
        typed = getattr(self._trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if typed is None else 1 << int(typed))
        parser = self._trt.OnnxParser(network, self._logger)  # it owns the weights until the build ends
        # An empty file parses well, and has no input.
        if not parser.parse_from_file(str(source)) or network.num_inputs != 1:
            cause = _describe(parser.get_error(0)) if parser.num_errors else "it does not have one input"
            raise PipeError(f"TensorRT cannot read {source.name}: {cause}. Use --engine ort for this model.")

        config, images = self._configured(builder, settings), network.get_input(0)
        profile = builder.create_optimization_profile()
        smallest, largest = ((count, *tuple(images.shape)[1:]) for count in (1, settings.batch_size))
        profile.set_shape(images.name, smallest, largest, largest)
        config.add_optimization_profile(profile)
        monitor, timings = _monitor(self._trt, activity), self._open_timings(config)  # both outlive the build
        config.progress_monitor = monitor

        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise self._failure(source, settings, config)
        destination.write_bytes(memoryview(plan))
        self._keep_timings(timings)
        # With no GPU a plan cannot be opened again to ask.
        tensors = [images, *map(network.get_output, range(network.num_outputs))]
        return [{"name": t.name, "shape": list(t.shape), "dtype": t.dtype.name} for t in tensors]

    def _configured(self, builder: Any, settings: BuildSettings) -> Any:
        trt, config = self._trt, builder.create_builder_config()
        (config.set_flag if settings.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        config.builder_optimization_level = settings.optimization_level
        if settings.workspace_mib is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mib << 20)
        if self._is_rtx_on_gpu(config):  # RTX's default targets leave out Turing
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        return config

    def _is_rtx_on_gpu(self, config: Any) -> bool:
        return self._on_gpu and hasattr(config, "set_compute_capability")

    def _open_timings(self, config: Any) -> Any:
        """The kernels' speeds from earlier builds. A damaged or foreign cache is started anew."""
        if self._timing_cache is None or not hasattr(config, "create_timing_cache"):
            return None
        known = b""
        with suppress(OSError):
            known = self._timing_cache.read_bytes()
        for content in (known, b""):
            timings = config.create_timing_cache(content)
            if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
                self._logger.errors.clear()
                return timings
        self._logger.errors.clear()
        return None

    def _keep_timings(self, timings: Any) -> None:
        if self._timing_cache and timings is not None and (content := timings.serialize()) is not None:
            with suppress(OSError):  # it only saves time
                files.write_bytes(self._timing_cache, memoryview(content))

    def _failure(self, source: Path, settings: BuildSettings, config: Any) -> PipeError:
        cause = f"TensorRT could not build {source.name}: {self._logger.cause()}."
        if any(map(is_out_of_memory, self._logger.errors)):
            return OutOfMemory(f"{cause} Try a smaller --batch-size or --workspace.")
        if self._is_rtx_on_gpu(config):
            return PipeError(
                f"{cause} Try another --precision. On a data-centre GPU, run `pip install tensorrt`."
            )
        first = "a larger --workspace" if settings.workspace_mib is not None else "a smaller --batch-size"
        return PipeError(f"{cause} Try {first}, or another --precision.")


def _monitor(trt: Any, activity: str) -> Any:
    """Reports the outermost phase that has several steps. The builder may call it from any thread."""
    context = copy_context()

    class Monitor(trt.IProgressMonitor):
        shown: tuple[str, int] | None = None
        done = 0

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if self.shown is None and num_steps > 1:
                self.shown = phase_name, num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if self.shown:  # an inner step moves no bar, but shows that the build is alive
                self.done = step + 1 if phase_name == self.shown[0] else self.done
                progress = events.Progress(activity, self.done, self.shown[1], figures=phase_name)
                context.copy().run(events.emit, progress)
            return True

        def phase_finish(self, phase_name: str) -> None:
            if self.shown and phase_name == self.shown[0]:
                self.shown, self.done = None, 0

    return Monitor()


def _describe(error: Any) -> str:
    node = f"node {error.node_name()} ({error.node_operator()}): " if error.node_name() else ""
    return node + " ".join(error.desc().split()).rstrip(".")
