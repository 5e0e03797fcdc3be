"""ONNX Runtime on the CPU, CUDA and DirectML, with its input and output bound on the device."""

import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline import environment
from pipeline.bundle import Bundle
from pipeline.convert.contract import INPUT, OUTPUT
from pipeline.devices import CPU, CUDA, DML, Device, nvidia_gpus, require_gpu
from pipeline.engines.base import Engine, Setting
from pipeline.errors import Unavailable
from pipeline.feeds import CudaImages, Images
from pipeline.preprocess import Floats

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "dml": "DmlExecutionProvider"}
_PACKAGES = {"cuda": "onnxruntime-gpu", "dml": "onnxruntime-directml"}
_ONLY_FATAL = 4


def open_session(path: Path, device: Device = CPU, threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or environment.default_threads()
    options.log_severity_level = _ONLY_FATAL  # errors arrive as exceptions anyway
    # Idle threads would otherwise spin, and take the cores from the feed and from other rows.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = _PROVIDERS[device.kind]
    provider_options = {} if device == CPU else {"device_id": device.index}
    if device.kind == "cuda":
        onnxruntime.preload_dlls()  # finds the CUDA libraries that came with torch
        provider_options["use_tf32"] = 0
    if device.kind == "dml":
        options.enable_mem_pattern = False
        options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    session = onnxruntime.InferenceSession(
        path, options, [(provider, provider_options)], enable_fallback=False
    )
    # A provider that fails to start is dropped with no error, and the CPU runs in its place.
    if session.get_providers()[0] != provider:
        raise Unavailable(
            f"ONNX Runtime could not start its {provider}. Check that the driver is recent and that "
            f"{_PACKAGES[device.kind]} is the only onnxruntime package installed, or pass --device cpu."
        )
    return session


class OrtEngine(Engine):
    reads = "onnx"
    # The CUDA provider has no int8 convolution: it would turn the weights back into floats.
    precisions: ClassVar = {
        "cpu": ("fp32", "fp16", "int8"),
        "cuda": ("fp32", "fp16"),
        "dml": ("fp32", "fp16", "int8"),
    }
    unusual = (("cpu", "fp16"), ("dml", "int8"))

    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        from onnxruntime import OrtValue

        self._values, self._device = OrtValue, setting.device
        self._classes = bundle.manifest.architecture.classes
        self._session = open_session(artifact, setting.device, setting.threads)
        self._binding = self._session.io_binding()
        self._outputs: dict[int, Any] = {}
        self.options = {
            "provider": self._session.get_providers()[0],
            "threads": self._session.get_session_options().intra_op_num_threads,
        }
        if setting.device.kind == "cuda":
            self.options |= {"tf32": False, "cuda_graphs": False}
        if setting.device == CPU and setting.precision == "fp16":
            self.options["note"] = "ONNX Runtime computes in fp32 wherever the CPU has no fp16 kernel."

    @staticmethod
    def best_device() -> Device:
        if nvidia_gpus() and environment.distribution_version(_PACKAGES["cuda"]):
            return CUDA
        return DML if environment.distribution_version(_PACKAGES["dml"]) else CPU

    @staticmethod
    def require(device: Device) -> None:
        if device.kind == "cuda":
            require_gpu(device, "ONNX Runtime on CUDA")
        if device.kind == "dml" and sys.platform != "win32":
            raise Unavailable("DirectML exists only on Windows. Here, use --device cpu or cuda.")
        package = _PACKAGES.get(device.kind)
        if package and not environment.distribution_version(package):
            raise Unavailable(
                f"ONNX Runtime on {device.kind} needs {package}. Run `pip uninstall onnxruntime "
                f"{' '.join(_PACKAGES.values())}`, then `pip install {package}`."
            )

    def put(self, images: Images) -> None:
        place = (self._device.kind, self._device.index)
        self._input: Any
        if isinstance(images, CudaImages):
            self._input = images
            self._binding.bind_input(INPUT, *place, np.float32, images.shape, images.address)
        else:
            # A binding reads raw memory, so any other layout would give wrong answers in silence.
            self._input = self._values.ortvalue_from_numpy(np.ascontiguousarray(images, np.float32), *place)
            self._binding.bind_ortvalue_input(INPUT, self._input)
        count = images.shape[0]
        if count not in self._outputs:
            shape = [count, self._classes]
            self._outputs[count] = self._values.ortvalue_from_shape_and_type(shape, np.float32, *place)
        self._binding.bind_ortvalue_output(OUTPUT, self._outputs[count])

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def logits(self) -> Floats:
        return np.array(self._binding.copy_outputs_to_cpu()[0])
