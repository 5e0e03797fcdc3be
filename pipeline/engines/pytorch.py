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
from pipeline.system.cuda.memory import FromTorch
from pipeline.system.devices import CPU, CUDA, Device, nvidia_gpus

if TYPE_CHECKING:
    import torch

Forward = Callable[["torch.Tensor"], "torch.Tensor"]
_WARM_UP_RUNS = 3  # in which cuDNN picks its kernels and the allocator settles, before a graph is captured


class TorchEngine(Engine):
    reads = "weights"
    library = "torch"
    precisions: ClassVar = {"cpu": ("fp32", "bf16"), "cuda": ("fp32", "tf32", "fp16", "bf16")}
    only_on_request = (("cpu", "bf16"), ("cuda", "tf32"), ("cuda", "bf16"))
    tuning_order = 3
    is_optional = False

    @staticmethod
    def best_device() -> Device:
        return CUDA if nvidia_gpus() and installation.cuda_of("torch") else CPU

    @staticmethod
    def require(device: Device) -> None:
        if device.kind not in TorchEngine.precisions:
            why = ", since torch-directml pins an old torch" * (device.kind == "dml")
            raise Unavailable(
                f"{'DirectML' if why else 'WebGPU'} is served by ONNX Runtime alone{why}. Give PyTorch "
                f"--device cpu or cuda, and run the model with `--engine ort --device {device.kind}`."
            )
        if device.kind == "cuda":
            driver.require(device, "PyTorch on CUDA")
            if fault := installation.torch_fault():
                raise Unavailable(fault)

    @staticmethod
    def open(config: RunConfig, bundle: Bundle, artifact: Path) -> Runner:
        return runner_for(config, bundle, forward_of(config, bundle))


def torch_device(device: Device) -> "torch.device":
    """The device for torch, once it is shown to work."""
    import torch

    TorchEngine.require(device)
    if device.kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable(
            f"This torch is built for CUDA {torch.version.cuda} and cannot use the driver, which supports "
            f"{nvidia_gpus()[0].cuda_driver}. Update the driver, or see docs/gpu.md, or pass --device cpu."
        )
    torch.cuda.set_device(device.index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", device.index)


def forward_of(config: RunConfig, bundle: Bundle) -> Forward:
    """From float32 NCHW to float32 logits, as for the other engines: so its casts are on the clock."""
    import torch

    from pipeline.models import layout, weights

    device = torch_device(config.device)
    dtype = getattr(torch, PRECISIONS[config.precision].torch_dtype or "float32")
    torch.set_num_threads(config.threads_per_stream)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allows_tf32(
            config.precision
        )
    model = weights.restore(bundle).to(dtype)
    layout.to_channels_last(model, device)
    run: Forward = model
    if config.profiled and config.engine == "torch":  # hooks would break a compiled graph up
        from pipeline.profiling import of_torch

        run = of_torch.with_named_layers(model)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return run(images.to(dtype).contiguous(memory_format=torch.channels_last)).float()

    return forward


def runner_for(config: RunConfig, bundle: Bundle, forward: Forward, *, one_shape: bool = False) -> Runner:
    import torch

    on_cuda = config.device.kind == "cuda"
    runner = _OnCuda(config, bundle, forward) if on_cuda else _OnCpu(forward, config.batch_size * one_shape)
    runner.options |= {"channels_last": True, "threads": torch.get_num_threads()}
    return runner


def _profile(runner: Runner, detail: Detail) -> Profile:
    from pipeline.profiling import of_torch

    def work() -> int:
        return len(time_calls(runner.run, Duration(detail.runs)))

    return of_torch.record(work, detail, on_gpu=isinstance(runner, CudaRunner))


class _OnCpu(Runner):
    def __init__(self, forward: Forward, smallest_batch: int) -> None:
        import torch

        self._torch, self._forward, self._smallest_batch, self.options = torch, forward, smallest_batch, {}

    def put(self, images: Images) -> None:
        self._count = images.shape[0]
        self._images = self._torch.from_numpy(padded(images, self._smallest_batch))

    def run(self) -> None:
        with self._torch.inference_mode():
            self._logits = self._forward(self._images)

    def profile(self, detail: Detail) -> Profile:
        return _profile(self, detail)

    def logits(self) -> Floats:
        return self._logits[: self._count].numpy()


class _OnCuda(CudaRunner):
    def __init__(self, config: RunConfig, bundle: Bundle, forward: Forward) -> None:
        import torch

        super().__init__(config, bundle, FromTorch(config.device))  # which also waits for the weights
        self._torch, self._forward = torch, forward
        self._images = self.input.owner.view(torch.float32).view(self.input_shape)
        self._logits = self.output.owner.view(torch.float32).view(self.output_shape)
        self._torch_stream = torch.cuda.ExternalStream(self.stream.handle, self._images.device)
        self._step: Callable[[], Any] = self._eagerly
        for _ in range(_WARM_UP_RUNS):
            self.run()
        if config.cuda_graphs:
            self._capture()

    def enqueue(self) -> None:
        with self._torch.cuda.stream(self._torch_stream):
            self._step()

    def profile(self, detail: Detail) -> Profile:
        return _profile(self, detail)

    def _eagerly(self) -> None:
        with self._torch.inference_mode():
            self._logits.copy_(self._forward(self._images))

    def _capture(self) -> None:
        cuda = self._torch.cuda
        graph = cuda.CUDAGraph()
        try:
            # The outer block puts the current stream back, which a failed capture does not.
            with (
                cuda.stream(self._torch_stream),
                cuda.graph(graph, stream=self._torch_stream, capture_error_mode="thread_local"),
            ):
                self._eagerly()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.note_graphs(refusal=f"the model cannot be captured ({summarize(error)})")
        else:
            self._step = graph.replay
            self.note_graphs()
