"""Runs a plan with TensorRT 10, 11 or RTX."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from pipeline.bundle.store import Bundle
from pipeline.engines.base import TRITON, Engine, PackSupport, RunConfig, Runner
from pipeline.engines.on_cuda import CudaRunner
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import OutOfMemory, PipeError, is_out_of_memory
from pipeline.images.preprocessing import UINT8
from pipeline.onnx_io.contract import INPUT, OUTPUT
from pipeline.profiling.records import Detail, Operator, Profile
from pipeline.system.cuda import driver
from pipeline.system.devices import CUDA, Device


class TrtEngine(Engine):
    reads = "plan"
    target = "tensorrt"
    library = "tensorrt"
    precisions: ClassVar = {"cuda": ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")}
    only_on_request = (("cuda", "tf32"), ("cuda", "bf16"), ("cuda", "fp8"))
    stream_devices = ("cuda",)
    tuning_order = 0
    packs: ClassVar = {TRITON: PackSupport(("cuda",), is_default=True)}

    @staticmethod
    def best_device() -> Device:
        return CUDA

    @staticmethod
    def require(device: Device) -> None:
        tensorrt_library.require()
        driver.require(device, "TensorRT")

    @staticmethod
    def open(config: RunConfig, bundle: Bundle, artifact: Path) -> Runner:
        return TrtRunner(config, bundle, artifact)


class TrtRunner(CudaRunner):
    def __init__(self, config: RunConfig, bundle: Bundle, artifact: Path, engine: Any = None) -> None:
        """`engine` is the plan, if another runner has already deserialized it."""
        super().__init__(config, bundle)
        self._arguments = (config, bundle, artifact)
        self._trt, self._logger = tensorrt_library.load()
        self._logger.errors.clear()
        self.options["library"] = self._trt.__name__
        # The bindings keep a runtime alive for its engine, and an engine for its contexts.
        if engine is None:
            engine = self._trt.Runtime(self._logger).deserialize_cuda_engine(artifact.read_bytes())
            self._check(engine is not None, f"open {artifact.name}")
        self._engine = engine
        self._runtime_configs: list[Any] = []
        self._context = self._new_context(own_graph=config.cuda_graphs)
        self._replay: Callable[[], None] | None = None
        self.run()  # the first run initializes the context, which cannot be captured
        if config.cuda_graphs:
            self._capture_graph()

    def clone(self) -> Runner:
        """The clone shares the weights, and has its own context, stream and buffers."""
        return TrtRunner(*self._arguments, engine=self._engine)

    def _capture_graph(self) -> None:
        if hasattr(self._trt, "CudaGraphStrategy"):  # RTX captures its own, once its kernels are compiled
            has_graph = self._context.is_stream_capturable(self.stream.handle)
        else:
            self._replay = self.stream.capture_graph(
                lambda: self._context.execute_async_v3(self.stream.handle)
            )
            has_graph = self._replay is not None
            self._logger.errors.clear()
        failure = None if has_graph else "the plan has a layer that cannot be captured"
        self.record_graph_capture(failure=failure)

    def enqueue(self) -> None:
        if self._replay:
            self._replay()
        else:
            self._check(self._context.execute_async_v3(self.stream.handle), "run")

    def profile(self, detail: Detail) -> Profile:
        layer_ms: dict[str, float] = defaultdict(float)
        base: Any = self._trt.IProfiler

        class Profiler(base):
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                layer_ms[layer_name] += ms / detail.runs

        # A profiler makes every run synchronous, so it gets a context of its own.
        context = self._new_context(own_graph=False)
        profiler = Profiler()
        self._check(context.execute_async_v3(self.stream.handle), "run")
        self.stream.synchronize()
        context.profiler = profiler
        for _ in range(detail.runs):
            self._check(context.execute_async_v3(self.stream.handle), "run")
            self.stream.synchronize()
        return Profile.of_means([Operator(name, "layer", ms) for name, ms in layer_ms.items()])

    def _new_context(self, *, own_graph: bool) -> Any:
        """Create an execution context on the static buffers. `own_graph` lets RTX capture a CUDA graph."""
        trt = self._trt
        engine = self._engine
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            runtime_config = engine.create_runtime_config()
            self._runtime_configs.append(runtime_config)  # it must outlive the context
            # Otherwise RTX runs slow fallback kernels while it compiles the specialized ones.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
            if own_graph and hasattr(trt, "CudaGraphStrategy"):
                runtime_config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            context = engine.create_execution_context(runtime_config)
        else:
            context = engine.create_execution_context()
        self._check(context is not None, "create an execution context")
        self._check(context.set_input_shape(INPUT, self.input_shape), f"accept a batch of {self.input_shape}")
        # TensorRT gets raw addresses, so another model's plan would write outside the buffers.
        actual = engine.get_tensor_dtype(INPUT).name, tuple(context.get_tensor_shape(OUTPUT))
        expected = "UINT8" if self.input_type == UINT8 else "FLOAT", self.output_shape
        if actual != expected:
            raise PipeError(
                f"The plan's input type and output shape are {actual}, not {expected}. "
                "Run `pipe build --force`."
            )
        for name, buffer in ((INPUT, self.input), (OUTPUT, self.output)):
            self._check(context.set_tensor_address(name, buffer.address), f"bind {name}")
        return context

    def _check(self, succeeded: bool, action: str) -> None:
        if succeeded:
            return
        if any(map(is_out_of_memory, self._logger.errors)):
            raise OutOfMemory
        raise PipeError(f"TensorRT could not {action}: {self._logger.cause()}. Try `pipe build --force`.")
