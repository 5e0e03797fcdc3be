"""PyTorch in eager mode, channels-last. In fp32 it is the reference for every other engine."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pipeline.bundle import Bundle
from pipeline.devices import CPU, CUDA, Device, nvidia_gpus, require_gpu
from pipeline.engines.base import Engine, Setting
from pipeline.errors import Unavailable
from pipeline.feeds import CudaImages, Images
from pipeline.preprocess import Floats

if TYPE_CHECKING:
    import torch


def _built_for_cuda() -> bool:
    """Told by its files, because importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*")))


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


def _to_tensor(images: Images, device: "torch.device") -> "torch.Tensor":
    import torch
    from torch.utils.dlpack import from_dlpack

    tensor = from_dlpack(images.owner) if isinstance(images, CudaImages) else torch.from_numpy(images)
    return tensor.to(device)


class TorchEngine(Engine):
    reads = "weights"
    library = "torch"
    precisions: ClassVar = {"cpu": ("fp32", "bf16"), "cuda": ("fp32", "fp16", "bf16")}
    unusual = (("cpu", "bf16"), ("cuda", "bf16"))

    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        import torch

        from pipeline.models import layout, weights

        self._torch, self._device = torch, torch_device(setting.device)
        self._dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(setting.precision, torch.float32)
        torch.set_num_threads(setting.threads_per_stream)
        self.options = {"channels_last": True, "threads": torch.get_num_threads()}
        if self._device.type == "cuda":
            if setting.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
                raise Unavailable("This GPU has no bf16 instructions. Use --precision fp16.")
            # cuDNN's default for fp32 is TF32, which has ten bits of mantissa
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
            self.options |= {"tf32": False, "cuda_graphs": False}
        self._model = weights.restore(bundle).to(self._dtype)
        layout.to_channels_last(self._model, self._device)

    @staticmethod
    def best_device() -> Device:
        return CUDA if nvidia_gpus() and _built_for_cuda() else CPU

    @staticmethod
    def require(device: Device) -> None:
        if device.kind == "dml":
            raise Unavailable(
                "DirectML is served by ONNX Runtime alone, since torch-directml pins an old torch. "
                "Give PyTorch --device cpu or cuda, and run the model with `--engine ort --device dml`."
            )
        if device.kind == "cuda":
            require_gpu(device, "PyTorch on CUDA")
            if not _built_for_cuda():
                raise Unavailable(
                    "This torch is built for CPUs only. Run `pip install --force-reinstall torch torchvision "
                    "--index-url https://download.pytorch.org/whl/cu130`."
                )

    def put(self, images: Images) -> None:
        self._images = _to_tensor(images, self._device)

    def run(self) -> None:
        with self._torch.inference_mode():
            # Converted on the clock, since the other engines take float32 NCHW too.
            images = self._images.to(self._dtype).contiguous(memory_format=self._torch.channels_last)
            self._logits: torch.Tensor = self._model(images).float()
        if self._device.type == "cuda":
            self._torch.cuda.current_stream(self._device).synchronize()

    def logits(self) -> Floats:
        return self._logits.cpu().numpy()
