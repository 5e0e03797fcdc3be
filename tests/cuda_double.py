"""A strict stand-in for the CUDA driver, whose "device" memory is the host's.

Queued work is done only when the host waits for something that depends on it, so a missing wait gives stale
data. With `eager_copies`, a stream that only copies runs at once, and corrupts a buffer reused too early.
"""

import ctypes
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pytest

from pipeline.feeds.base import CudaImages
from pipeline.system.cuda import driver, memory
from pipeline.system.devices import nvidia_gpus

KERNEL_MS = 2.0
BYTES_PER_MS = 1e6
ALIGNMENT = 256
_CONVERTED = set()


@dataclass(eq=False)
class Queue:
    work: deque = field(default_factory=deque)
    now_ms: float = 0.0
    computes: bool = False
    capture: list | None = None
    is_invalidated: bool = False


@dataclass(eq=False)
class Mark:
    """One recording of an event."""

    queue: Queue
    at_ms: float | None = None


class Refused(Exception):
    pass


class Driver:
    def __init__(self, *, eager_copies=False, capacity=1 << 30):
        self.real = pytest.importorskip("cuda.bindings.driver")
        self.CUstreamCaptureMode = self.real.CUstreamCaptureMode
        self.eager_copies = eager_copies
        self.capacity = capacity
        self.blocks = {}
        self.objects = [None]
        self.calls = []
        self.has_context = False

    def __getattr__(self, name):
        """Each function returns as the bindings do: a status, and then its results."""
        action = object.__getattribute__(self, f"_{name}")
        real = getattr(self.real, name)

        def call(*arguments):
            self.calls.append(name)
            if name not in _CONVERTED and not nvidia_gpus():
                _CONVERTED.add(name)
                with suppress(RuntimeError):  # the real bindings check the arguments, then find no driver
                    real(*arguments)
            try:
                results = action(*arguments)
            except Refused as refusal:
                return getattr(self.real.CUresult, f"CUDA_ERROR_{refusal}"), None
            return (self.real.CUresult.CUDA_SUCCESS, *([] if results is None else [results]))

        return call

    def view(self, address, shape, dtype, *kinds):
        """Return the memory at `address`, which must lie within one live allocation of one of these kinds."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        inside = (
            k for start, (k, block) in self.blocks.items() if start <= address <= start + len(block) - size
        )
        assert next(inside, None) in kinds, (
            f"{size} bytes at {address:#x} are not {' or '.join(kinds)} memory"
        )
        return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address)).view(dtype).reshape(shape)

    def launch(self, stream, kernel, ms=KERNEL_MS):
        """Queue work, or record it if the stream is capturing."""
        queue = self._find(stream, Queue)
        queue.computes |= ms == KERNEL_MS

        def timed():
            kernel()
            queue.now_ms += ms

        (queue.work if queue.capture is None else queue.capture).append(timed)
        if self.eager_copies and not queue.computes:
            self._drain(queue)

    def batch(self, images):
        """Return a batch in device memory which, like DALI's, is freed as soon as nothing refers to it."""
        buffer = memory.DriverAllocator().allocate(images.nbytes)
        self.view(buffer.address, images.shape, images.dtype, "device")[:] = images
        return CudaImages(buffer.address, images.shape, buffer)

    def _find(self, handle, kind):
        assert isinstance(self.objects[int(handle)], kind), "a handle that is null, freed or of another kind"
        return self.objects[int(handle)]

    def _new(self, kind, thing):
        if not self.has_context:
            raise Refused("INVALID_CONTEXT")
        self.objects.append(thing)
        return kind(len(self.objects) - 1)

    def _drain(self, queue, until=None):
        if queue.capture is not None:
            queue.is_invalidated = True
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")
        while queue.work and not (until and until.at_ms is not None):
            queue.work.popleft()()

    def _allocate(self, kind, size):
        if not self.has_context:
            raise Refused("INVALID_CONTEXT")
        if size + sum(len(block) for _, block in self.blocks.values()) > self.capacity:
            raise Refused("OUT_OF_MEMORY")
        block = np.full(size + ALIGNMENT, 0xFF, np.uint8)  # as floats, these are NaNs
        block = block[-block.ctypes.data % ALIGNMENT :][:size]
        self.blocks[block.ctypes.data] = kind, block
        return block.ctypes.data

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, index):
        return self.real.CUdevice(index)

    def _cuDevicePrimaryCtxRetain(self, device):
        return self.real.CUcontext(1)

    def _cuCtxSetCurrent(self, context):
        self.has_context = True

    def _cuMemAlloc(self, size):
        return self.real.CUdeviceptr(self._allocate("device", size))

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate("pinned", size)

    def _cuMemFree(self, pointer):
        self.blocks.pop(int(pointer))

    _cuMemFreeHost = _cuMemFree

    def _cuStreamCreate(self, flags):
        assert flags == self.real.CUstream_flags.CU_STREAM_NON_BLOCKING
        return self._new(self.real.CUstream, Queue())

    def _cuStreamSynchronize(self, stream):
        self._drain(self._find(stream, Queue))

    def _cuMemcpyAsync(self, destination, source, size, stream):
        def copy():
            target = self.view(destination, (size,), np.uint8, "device", "pinned")
            target[:] = self.view(source, (size,), np.uint8, "device", "pinned")

        self.launch(stream, copy, size / BYTES_PER_MS)

    def _cuMemsetD8Async(self, address, value, size, stream):
        self.launch(stream, lambda: self.view(address, (size,), np.uint8, "device").fill(value))

    def _cuEventCreate(self, flags):
        return self._new(self.real.CUevent, [None])

    def _cuEventDestroy(self, handle):
        self.objects[int(handle)] = None

    _cuGraphDestroy = _cuGraphExecDestroy = _cuEventDestroy

    def _cuEventRecord(self, event, stream):
        mark = self._find(event, list)[0] = Mark(self._find(stream, Queue))
        self.launch(stream, lambda: setattr(mark, "at_ms", mark.queue.now_ms), 0)

    def _cuEventSynchronize(self, event):
        if mark := self._find(event, list)[0]:
            self._drain(mark.queue, mark)

    def _cuStreamWaitEvent(self, stream, event, flags):
        mark = self._find(event, list)[0]
        self.launch(stream, lambda: mark and self._drain(mark.queue, mark), 0)

    def _cuEventElapsedTime(self, start, end):
        times = [self._find(event, list)[0].at_ms for event in (start, end)]
        if None in times:
            raise Refused("NOT_READY")
        return times[1] - times[0]

    def _cuStreamBeginCapture(self, stream, mode):
        self._find(stream, Queue).capture = []

    def _cuStreamEndCapture(self, stream):
        queue = self._find(stream, Queue)
        if queue.capture is None:
            raise Refused("ILLEGAL_STATE")
        captured = tuple(queue.capture)
        queue.capture = None
        if queue.is_invalidated:
            queue.is_invalidated = False
            raise Refused("STREAM_CAPTURE_INVALIDATED")
        return self._new(self.real.CUgraph, captured)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(self.real.CUgraphExec, self._find(graph, tuple))

    def _cuGraphLaunch(self, graph, stream):
        self._find(stream, Queue).work.extend(self._find(graph, tuple))


def install(monkeypatch, **options):
    double = Driver(**options)
    monkeypatch.setattr(driver, "bindings", lambda: double)
    monkeypatch.setattr(memory, "allocator_for", lambda _: memory.DriverAllocator())
    return double
