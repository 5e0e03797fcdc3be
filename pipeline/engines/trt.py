"""TensorRT: runs a plan on a stream of its own, with buffers allocated once."""

import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline import tensorrt_library
from pipeline.bundle import Bundle
from pipeline.convert.contract import INPUT, OUTPUT
from pipeline.devices import CUDA, Device, require_gpu
from pipeline.engines import cuda_memory
from pipeline.engines.base import Engine, Setting
from pipeline.errors import PipeError
from pipeline.feeds import CudaImages, Images
from pipeline.preprocess import Floats


class TrtEngine(Engine):
    reads = "plan"
    target = "tensorrt"
    library = "tensorrt"
    precisions: ClassVar = {"cuda": ("fp32", "fp16", "int8")}

    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        self._memory = cuda_memory.open_memory(setting.device)
        trt, self._logger = tensorrt_library.load()
        self._runtime = trt.Runtime(self._logger)  # it must outlive the engine, and the engine the context
        self._engine = self._runtime.deserialize_cuda_engine(artifact.read_bytes())
        self._expect(self._engine is not None, f"open {artifact.name}")
        self._context = self._engine.create_execution_context(*self._runtime_config(trt))
        self._expect(self._context is not None, "make an execution context")

        self._classes = bundle.manifest.architecture.classes
        self._input_type = np.dtype(setting.input_type)
        input_bytes = setting.batch_size * math.prod(bundle.preprocess.shape) * self._input_type.itemsize
        self._input, self._input_address = self._memory.allocate(input_bytes)
        self._output, output_address = self._memory.allocate(setting.batch_size * self._classes * 4)
        self._expect(self._context.set_tensor_address(OUTPUT, output_address), "bind its output")
        self.options = {
            "library": trt.__name__,
            "memory": self._memory.name,
            "tf32": False,
            "cuda_graphs": False,
        }

    @staticmethod
    def best_device() -> Device:
        return CUDA

    @staticmethod
    def require(device: Device) -> None:
        tensorrt_library.require()
        require_gpu(device, "TensorRT")
        cuda_memory.require(device)

    def put(self, images: Images) -> None:
        self._expect(self._context.set_input_shape(INPUT, images.shape), f"take a batch of {images.shape}")
        if isinstance(images, CudaImages):
            address = images.address
        else:
            address, images = self._input_address, np.ascontiguousarray(images, self._input_type)
            self._memory.upload(self._input, images)
        self._images = images  # the GPU reads it until the next run ends
        self._expect(self._context.set_tensor_address(INPUT, address), "bind its input")

    def run(self) -> None:
        self._expect(self._context.execute_async_v3(self._memory.stream_handle), "run")
        self._memory.synchronise()

    def logits(self) -> Floats:
        logits = np.empty((self._images.shape[0], self._classes), np.float32)
        self._memory.download(self._output, logits)
        return logits

    def _runtime_config(self, trt: Any) -> list[Any]:
        """Unless told otherwise, RTX runs slow general kernels while it compiles those for a new shape."""
        if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            return []
        self._config = self._engine.create_runtime_config()  # it must outlive the context
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = eager
        return [self._config]

    def _expect(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise PipeError(
                f"TensorRT could not {action}: {self._logger.cause()}. Try `pipe build --force`, or a "
                "smaller --batch-size."
            )
