"""PyTorch in eager mode, channels-last. In fp32 it is the reference for every other engine."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.bundle.store import Bundle
from pipeline.engines.base import Engine, RunConfig, Runner, allows_tf32, padded
from pipeline.engines.on_cuda import CudaRunner
from pipeline.errors import Unavailable, is_out_of_memory, summarize
from pipeline.feeds.base import Images
from pipeline.images.preprocessing import Floats
from pipeline.measure.clock import Duration, time_calls
from pipeline.precisions.registry import PRECISIONS
from pipeline.profiling.records import Detail, Profile
from pipeline.system import installation
from pipeline.system.cuda import driver
from pipeline.system.cuda.memory import TorchAllocator
from pipeline.system.devices import CPU, CUDA, Device, nvidia_gpus

if TYPE_CHECKING:
    import torch

Forward = Callable[["torch.Tensor"], "torch.Tensor"]
_WARM_UP_RUNS = 3  # before a graph is captured, so that cuDNN has chosen its kernels and memory is allocated


class TorchEngine(Engine):
    reads = "weights"
    library = "torch"
    precisions: ClassVar = {"cpu": ("fp32", "bf16"), "cuda": ("fp32", "tf32", "fp16", "bf16")}
    only_on_request = (("cpu", "bf16"), ("cuda", "tf32"), ("cuda", "bf16"))
    dynamic_batch_devices: ClassVar[tuple[str, ...]] = ("cpu",)
    tuning_order = 3
    is_optional = False

    @staticmethod
    def best_device() -> Device:
        return CUDA if nvidia_gpus() and installation.cuda_of("torch") else CPU

    @staticmethod
    def require(device: Device) -> None:
        if device.kind not in TorchEngine.precisions:
            if device.kind == "dml":
                cause = "DirectML is served by ONNX Runtime alone, because torch-directml pins an old torch."
            else:
                cause = "WebGPU is served by ONNX Runtime alone."
            raise Unavailable(
                f"{cause} Use --device cpu or cuda for PyTorch, or run the model with "
                f"`--engine ort --device {device.kind}`."
            )
        if device.kind == "cuda":
            driver.require(device, "PyTorch on CUDA")
            fault = installation.torch_fault()
            if fault:
                raise Unavailable(fault)

    @staticmethod
    def open(config: RunConfig, bundle: Bundle, artifact: Path) -> Runner:
        forward = load_forward(config, bundle, name_layers=config.profiled)
        return runner_for(config, bundle, forward)


def torch_device(device: Device) -> "torch.device":
    """Check that torch can use the device, make it the current one, and return it."""
    import torch

    TorchEngine.require(device)
    if device.kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable(
            f"This torch is built for CUDA {torch.version.cuda} and cannot use the driver, which supports "
            f"{nvidia_gpus()[0].cuda_driver}. Update the driver (see docs/gpu.md), or use --device cpu."
        )
    torch.cuda.set_device(device.index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", device.index)


def load_forward(config: RunConfig, bundle: Bundle, *, name_layers: bool = False) -> Forward:
    """Return a function from float32 NCHW images to float32 logits.

    The casts are inside it, so they are timed, as they are for the other engines. `name_layers` adds the
    hooks that label each module for the profiler.
    """
    import torch

    from pipeline.models import heads, layout, weights

    device = torch_device(config.device)
    dtype = getattr(torch, PRECISIONS[config.precision].torch_dtype or "float32")
    torch.set_num_threads(config.threads_per_stream)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = allows_tf32(config.precision)
        torch.backends.cuda.matmul.allow_tf32 = allows_tf32(config.precision)
    model = weights.restore(bundle).to(dtype)
    layout.to_channels_last(model, device)
    run: Forward = model
    if name_layers:
        from pipeline.profiling import of_torch

        run = of_torch.with_named_layers(model)
    if config.features:
        run = heads.with_features(model, bundle.manifest.architecture, config.features)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return run(images.to(dtype).contiguous(memory_format=torch.channels_last)).float()

    return forward


def runner_for(config: RunConfig, bundle: Bundle, forward: Forward, *, static_shape: bool = False) -> Runner:
    import torch

    runner: Runner
    if config.device.kind == "cuda":
        runner = TorchCudaRunner(config, bundle, forward)
    else:
        runner = TorchCpuRunner(forward, pad_to=config.batch_size if static_shape else 0)
    runner.options |= {"channels_last": True, "threads": torch.get_num_threads()}
    return runner


def _profile(runner: Runner, detail: Detail) -> Profile:
    from pipeline.profiling import of_torch

    def work() -> int:
        return len(time_calls(runner.run, Duration(detail.runs)))

    return of_torch.record(work, detail, on_gpu=isinstance(runner, CudaRunner))


class TorchCpuRunner(Runner):
    def __init__(self, forward: Forward, pad_to: int) -> None:
        import torch

        self.options = {}
        self._torch = torch
        self._forward = forward
        self._pad_to = pad_to

    def put(self, images: Images) -> None:
        self._count = images.shape[0]
        self._images = self._torch.from_numpy(padded(images, self._pad_to))

    def run(self) -> None:
        with self._torch.inference_mode():
            self._logits = self._forward(self._images)

    def profile(self, detail: Detail) -> Profile:
        return _profile(self, detail)

    def logits(self) -> Floats:
        return self._logits[: self._count].numpy()


class TorchCudaRunner(CudaRunner):
    def __init__(self, config: RunConfig, bundle: Bundle, forward: Forward) -> None:
        import torch

        # The allocator synchronizes the device, so the weights have arrived before the first run.
        super().__init__(config, bundle, TorchAllocator(config.device))
        self._torch = torch
        self._forward = forward
        self._images = self.input.owner.view(torch.float32).view(self.input_shape)
        self._logits = self.output.owner.view(torch.float32).view(self.output_shape)
        self._torch_stream = torch.cuda.ExternalStream(self.stream.handle, self._images.device)
        self._step: Callable[[], Any] = self._run_eagerly
        for _ in range(_WARM_UP_RUNS):
            self.run()
        if config.cuda_graphs:
            self._capture_graph()

    def enqueue(self) -> None:
        with self._torch.cuda.stream(self._torch_stream):
            self._step()

    def profile(self, detail: Detail) -> Profile:
        return _profile(self, detail)

    def _run_eagerly(self) -> None:
        with self._torch.inference_mode():
            self._logits.copy_(self._forward(self._images))

    def _capture_graph(self) -> None:
        cuda = self._torch.cuda
        graph = cuda.CUDAGraph()
        try:
            # The outer context restores the current stream, which a failed capture does not do.
            with (
                cuda.stream(self._torch_stream),
                cuda.graph(graph, stream=self._torch_stream, capture_error_mode="thread_local"),
            ):
                self._run_eagerly()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.record_graph_capture(failure=f"the model cannot be captured ({summarize(error)})")
        else:
            self._step = graph.replay
            self.record_graph_capture()
