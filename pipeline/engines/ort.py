"""ONNX Runtime on the CPU, CUDA and DirectML, with its input and output bound on the device."""

import copy
import functools
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline import environment
from pipeline.bundle import Bundle
from pipeline.convert.contract import INPUT, OUTPUT
from pipeline.devices import CPU, CUDA, DML, Device, nvidia_gpus
from pipeline.engines import ort_session
from pipeline.engines.base import Engine, Setting, padded
from pipeline.feeds import CudaImages, Images
from pipeline.preprocess import Floats

# At each new shape CUDA plans every convolution again, and DirectML compiles only a graph of known shapes.
# So there a short batch is padded, and the padding's logits are dropped.
_ONE_SHAPE = ("cuda", "dml")


class OrtEngine(Engine):
    reads = "onnx"
    library = "onnxruntime"
    # The CUDA provider has no int8 convolution: it would turn the weights back into floats.
    precisions: ClassVar = {
        "cpu": ("fp32", "fp16", "int8"),
        "cuda": ("fp32", "fp16"),
        "dml": ("fp32", "fp16", "int8"),
    }
    unusual = (("cpu", "fp16"), ("dml", "int8"))
    has_streams = ("cpu",)

    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        from onnxruntime import OrtValue

        device = setting.device
        self._values, self._classes = OrtValue, bundle.manifest.architecture.classes
        self._fixed_batch = setting.batch_size if device.kind in _ONE_SHAPE else None
        tf32 = setting.precision != "fp32"  # turning it off also bars fp16 convolutions from Tensor Cores
        self._input_type, self._threads = np.dtype(setting.input_type), setting.threads_per_stream
        self._open = functools.partial(
            ort_session.open_session,
            artifact,
            device,
            threads=self._threads,
            fixed_batch=self._fixed_batch,
            tf32=tf32,
            brief=setting.brief and (device, setting.precision) == (CPU, "fp32"),
        )
        self._bind(self._open())
        self._place = (device.kind, device.index)
        self.options = {
            "provider": self._session.get_providers()[0],
            "threads": self._threads * setting.streams,
        }
        if device.kind == "cuda":
            self.options |= {"tf32": tf32, "cuda_graphs": False}
        elif device.kind == "dml" and device.index:  # from Python, buffers are always made on adapter 0
            self._place = ("cpu", 0)
            self.options["note"] = f"On {device}, latency includes the copies to and from the adapter."
        elif device == CPU and setting.precision == "fp16":
            self.options["note"] = "ONNX Runtime computes in fp32 wherever the CPU has no fp16 kernel."

    @staticmethod
    def best_device() -> Device:
        if nvidia_gpus() and environment.distribution_version(ort_session.PACKAGES["cuda"]):
            return CUDA
        # Every Windows install has the package, with or without a GPU.
        has_dml = environment.distribution_version(ort_session.PACKAGES["dml"])
        return DML if has_dml and not ort_session.start_failure(DML) else CPU

    @staticmethod
    def require(device: Device) -> None:
        ort_session.require_package(device)

    def twin(self) -> Engine:
        twin = copy.copy(self)
        # A session with no threads of its own serves any number of callers from one copy of the weights.
        twin._bind(self._session if self._threads == 1 else self._open())
        return twin

    def _bind(self, session: Any) -> None:
        self._session, self._binding = session, session.io_binding()
        self._outputs: dict[int, Any] = {}

    def put(self, images: Images) -> None:
        self._count = images.shape[0]
        size = self._fixed_batch or self._count
        images = padded(images, size)
        self._input: Any
        if isinstance(images, CudaImages):
            self._input = images
            self._binding.bind_input(INPUT, *self._place, self._input_type.type, images.shape, images.address)
        else:
            # A binding reads raw memory, so any other layout would give wrong answers in silence.
            dense = np.ascontiguousarray(images, self._input_type)
            self._input = self._values.ortvalue_from_numpy(dense, *self._place)
            self._binding.bind_ortvalue_input(INPUT, self._input)
        if size not in self._outputs:
            shape = [size, self._classes]
            self._outputs[size] = self._values.ortvalue_from_shape_and_type(shape, np.float32, *self._place)
        self._binding.bind_ortvalue_output(OUTPUT, self._outputs[size])

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def logits(self) -> Floats:
        return np.array(self._binding.copy_outputs_to_cpu()[0][: self._count])
