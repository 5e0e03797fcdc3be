"""Streams, events and graphs, through NVIDIA's `cuda-bindings`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from pipeline.errors import OutOfMemory, PipeError, Unavailable
from pipeline.system import environment
from pipeline.system.devices import Device, require_gpu

_NON_BLOCKING = 1  # it does not wait for the legacy default stream


def require(device: Device, needed_by: str) -> None:
    """Raise Unavailable unless the GPU exists, and `cuda-bindings` is installed and suits its driver."""
    driver_major = int(float(require_gpu(device, needed_by).cuda_driver))
    if not environment.version("cuda-bindings"):
        raise Unavailable(f"{needed_by} needs NVIDIA's driver bindings. Run `pip install cuda-bindings`.")
    too_new = driver_major + 1  # these bindings would look for functions that the driver lacks
    if not environment.is_older("cuda-bindings", (too_new,)):
        raise Unavailable(
            f'The driver is too old for cuda-bindings. Run `pip install "cuda-bindings<{too_new}"`.'
        )


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: object) -> Any:
    """Call a driver function, check its status, and return its result if it has one."""
    status, *values = getattr(bindings(), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemory
    if status.name != "CUDA_SUCCESS":
        raise PipeError(f"CUDA's {name} failed with {status.name}. `pipe doctor` checks the install.")
    return values[0] if values else None


def release_with(owner: object, name: str, handle: object) -> None:
    """Call the driver function `name` on `handle` when `owner` is garbage collected.

    It is skipped at exit, when the context may be gone and the driver frees everything anyway.
    """
    weakref.finalize(owner, getattr(bindings(), name), handle).atexit = False


def make_current(device: Device) -> None:
    """Bind this thread to the GPU's primary context, which torch, DALI, ONNX Runtime and TensorRT share."""
    call("cuInit", 0)
    handle = call("cuDeviceGet", device.index)
    context = call("cuDevicePrimaryCtxRetain", handle)
    call("cuCtxSetCurrent", context)


class Event:
    def __init__(self) -> None:
        self.handle = call("cuEventCreate", 0)
        release_with(self, "cuEventDestroy", self.handle)

    def synchronize(self) -> None:
        """Wait for the event. This returns at once if it was never recorded."""
        call("cuEventSynchronize", self.handle)

    def seconds_since(self, start: "Event") -> float:
        self.synchronize()
        return float(call("cuEventElapsedTime", start.handle, self.handle)) / 1000


class Stream:
    """A CUDA stream. It is never destroyed, because torch and ONNX Runtime keep its handle."""

    def __init__(self) -> None:
        self._stream = call("cuStreamCreate", _NON_BLOCKING)
        self.handle = int(self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Queue a copy of `size` bytes. Each address is in device memory or pinned host memory."""
        call("cuMemcpyAsync", destination, source, size, self._stream)

    def clear(self, address: int, size: int) -> None:
        call("cuMemsetD8Async", address, 0, size, self._stream)

    def record(self, event: Event) -> None:
        call("cuEventRecord", event.handle, self._stream)

    def wait_for(self, event: Event) -> None:
        call("cuStreamWaitEvent", self._stream, event.handle, 0)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self._stream)

    def abandon_capture(self) -> None:
        """End a capture that a library left open when it failed. Until then, no thread could allocate."""
        status, graph = bindings().cuStreamEndCapture(self._stream)  # it fails if none was open
        if status.name == "CUDA_SUCCESS":
            call("cuGraphDestroy", graph)

    def capture_graph(self, enqueue: Callable[[], bool]) -> Callable[[], None] | None:
        """Capture what `enqueue` queues as a CUDA graph. Returns a function that replays it, or None."""
        # Thread-local, so that a feed's threads may go on allocating.
        mode = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            was_enqueued = enqueue()
        finally:
            status, graph = bindings().cuStreamEndCapture(self._stream)
        if status.name != "CUDA_SUCCESS":
            return None
        try:
            if not was_enqueued:
                return None
            executable = call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)
        replay = functools.partial(call, "cuGraphLaunch", executable, self._stream)
        release_with(replay, "cuGraphExecDestroy", executable)
        return replay
