"""A stand-in for TensorRT's runtime and a CUDA stream, whose "plan" is an ONNX file.

It reads and writes the addresses that it is given, and does queued work only when synchronised.
"""

import ctypes
import math
from types import SimpleNamespace

import numpy as np
import onnxruntime

from pipeline import tensorrt_library
from pipeline.engines import cuda_memory


def floats_at(address, shape):
    return np.ctypeslib.as_array((ctypes.c_float * math.prod(shape)).from_address(address)).reshape(shape)


class Memory:
    name = "double"
    stream_handle = 7

    def __init__(self):
        self.queue = []

    def allocate(self, size):
        buffer = np.full(size // 4, np.nan, np.float32)
        return buffer, buffer.ctypes.data

    def upload(self, buffer, values):
        self.queue.append(
            lambda: np.copyto(buffer[: values.size], floats_at(values.ctypes.data, (values.size,)))
        )

    def download(self, buffer, values):
        assert not self.queue, "run() returned before the stream had finished"
        values.flat = buffer[: values.size]

    def synchronise(self):
        while self.queue:
            self.queue.pop(0)()


class Context:
    def __init__(self, plan, memory, largest_batch):
        self._session = onnxruntime.InferenceSession(plan, providers=["CPUExecutionProvider"])
        self._memory, self._largest_batch = memory, largest_batch
        self._addresses, self._shape = {}, None

    def set_input_shape(self, name, shape):
        self._shape = shape
        return name == "images" and 1 <= shape[0] <= self._largest_batch

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in ("images", "logits")

    def execute_async_v3(self, stream_handle):
        def compute():
            (logits,) = self._session.run(None, {"images": floats_at(self._addresses["images"], self._shape)})
            floats_at(self._addresses["logits"], logits.shape)[:] = logits

        self._memory.queue.append(compute)
        return stream_handle == self._memory.stream_handle and len(self._addresses) == 2 and bool(self._shape)


def install(monkeypatch, largest_batch):
    memory = Memory()

    def deserialize(plan):
        engine = SimpleNamespace(create_execution_context=lambda: Context(plan, memory, largest_batch))
        return engine if plan else None

    module = SimpleNamespace(
        __name__="double", Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=deserialize)
    )
    monkeypatch.setattr(
        tensorrt_library, "load", lambda: (module, SimpleNamespace(cause=lambda: "logged cause"))
    )
    monkeypatch.setattr(cuda_memory, "open_memory", lambda _: memory)
