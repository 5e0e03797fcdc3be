"""A strict stand-in for TensorRT's runtime, on the CUDA double. Its "plan" is an ONNX file.

It reads and writes the addresses that it is given, and refuses what TensorRT's headers say it refuses: by
logging and returning False or None. The public names are TensorRT's own, as a test checks.
"""

from enum import Enum
from types import SimpleNamespace

import numpy as np
import onnx

from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.onnx_io.ort_session import open_session
from tests.cuda_double import ALIGNMENT

DataType = Enum("DataType", "FLOAT UINT8")
CudaGraphStrategy = Enum("CudaGraphStrategy", "DISABLED WHOLE_GRAPH_CAPTURE")
DynamicShapesKernelSpecializationStrategy = Enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER")


class IProfiler:
    def report_layer_time(self, layer_name, ms):
        raise NotImplementedError


class IRuntimeConfig:
    __slots__ = ("cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")


class Runtime:
    def __init__(self, logger):
        self._world = logger.world

    def deserialize_cuda_engine(self, serialized_engine):
        assert self._world.cuda.has_context
        if not serialized_engine:
            return self._world.refuse("Serialization assertion failed") or None
        return ICudaEngine(self._world, serialized_engine)


class ICudaEngine:
    def __init__(self, world, plan):
        self._world = world
        self._session = open_session(plan, simulate=True)
        self._layers = [node.name for node in onnx.load_from_string(plan).graph.node]

    def get_tensor_dtype(self, name):
        (tensor,) = (
            tensor
            for tensor in (*self._session.get_inputs(), *self._session.get_outputs())
            if tensor.name == name
        )
        return DataType.UINT8 if "uint8" in tensor.type else DataType.FLOAT

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        self._world.configs.append(runtime_config)
        if self._world.is_full:
            return (
                self._world.refuse("[defaultAllocator.cpp::allocate::31] Cuda Runtime (out of memory)")
                or None
            )
        return IExecutionContext(self._world, self)


class IExecutionContext:
    profiler = None

    def __init__(self, world, engine):
        self._world = world
        self._engine = engine
        (self._input,) = engine._session.get_inputs()
        (self._output,) = engine._session.get_outputs()
        self._addresses = {}
        self._shape = None
        self._last_run = None

    def set_input_shape(self, name, shape):
        fits = 1 <= shape[0] <= self._world.largest_batch and list(shape[1:]) == self._input.shape[1:]
        if name != self._input.name or not fits:
            return self._world.refuse(f"Set dimension {shape} does not satisfy any optimization profiles")
        self._shape = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        (tensor,) = (tensor for tensor in (self._input, self._output) if tensor.name == name)
        return [self._shape[0] if self._shape else -1, *tensor.shape[1:]]

    def set_tensor_address(self, name, memory):
        if name not in (self._input.name, self._output.name) or memory % ALIGNMENT:
            return self._world.refuse("Invalid tensor name, or a misaligned address")
        self._addresses[name] = memory
        return True

    def is_stream_capturable(self, stream):
        return self._world.is_capturable

    def execute_async_v3(self, stream_handle):
        cuda = self._world.cuda
        shape = self._shape
        source, result = (self._addresses.get(tensor.name) for tensor in (self._input, self._output))
        if not (shape and source and result):
            return self._world.refuse("Not all shapes are specified, or an address is not set")
        # The first run at a shape updates the context, which waits for the stream, and so breaks a capture.
        must_wait = shape != self._last_run or not self._world.is_capturable or self.profiler
        if must_wait and cuda.cuStreamSynchronize(stream_handle)[0]:
            return self._world.refuse("operation not permitted when stream is capturing")
        self._last_run = shape
        dtype = np.uint8 if "uint8" in self._input.type else np.float32

        def compute():
            images = cuda.view(source, shape, dtype, "device")
            (logits,) = self._engine._session.run(None, {self._input.name: images})
            cuda.view(result, logits.shape, np.float32, "device")[:] = logits

        cuda.launch(stream_handle, compute)
        for layer in self._engine._layers if self.profiler else ():
            self.profiler.report_layer_time(layer, 0.25)
        return True


def install(monkeypatch, cuda, largest_batch=32, *, rtx=False, is_capturable=True, is_full=False):
    errors = []

    def refuse(message):
        errors.append(message)
        return False

    world = SimpleNamespace(**locals(), configs=[])
    module = SimpleNamespace(__name__="double", Runtime=Runtime, IProfiler=IProfiler)
    if rtx:
        module.CudaGraphStrategy = CudaGraphStrategy
        module.DynamicShapesKernelSpecializationStrategy = DynamicShapesKernelSpecializationStrategy
    logger = SimpleNamespace(world=world, errors=errors, cause=lambda: errors[0])
    monkeypatch.setattr(tensorrt_library, "load", lambda: (module, logger))
    return world
