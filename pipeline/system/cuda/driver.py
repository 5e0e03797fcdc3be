"""Streams, events and graphs, through NVIDIA's `cuda-bindings`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from pipeline.errors import OutOfMemory, PipeError, Unavailable
from pipeline.system import environment
from pipeline.system.devices import Device, require_gpu

_NON_BLOCKING = 1  # it does not wait for the legacy default stream


def require(device: Device, who: str) -> None:
    newest = int(float(require_gpu(device, who).cuda_driver))
    if not environment.version("cuda-bindings"):
        raise Unavailable(f"{who} needs NVIDIA's driver bindings. Run `pip install cuda-bindings`.")
    if not environment.is_older("cuda-bindings", (newest + 1,)):  # they would look for newer functions
        raise Unavailable(
            f'The driver is too old for cuda-bindings. Run `pip install "cuda-bindings<{newest + 1}"`.'
        )


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: object) -> Any:
    """What the driver's function gives besides its status."""
    status, *values = getattr(bindings(), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemory
    if status.name != "CUDA_SUCCESS":
        raise PipeError(f"CUDA's {name} failed with {status.name}. `pipe doctor` checks the install.")
    return values[0] if values else None


def release_with(owner: object, name: str, handle: object) -> None:
    """Not at exit, when the context may be gone, and the driver frees everything anyway."""
    weakref.finalize(owner, getattr(bindings(), name), handle).atexit = False


def make_current(device: Device) -> None:
    """For this thread. It is the primary context, which torch, DALI, ONNX Runtime and TensorRT all use."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device.index)))


class Event:
    def __init__(self) -> None:
        self.handle = call("cuEventCreate", 0)
        release_with(self, "cuEventDestroy", self.handle)

    def synchronize(self) -> None:
        """Returns at once if it was never recorded."""
        call("cuEventSynchronize", self.handle)

    def seconds_since(self, start: "Event") -> float:
        self.synchronize()
        return float(call("cuEventElapsedTime", start.handle, self.handle)) / 1000


class Stream:
    """Never destroyed, since torch and ONNX Runtime keep the handle of any stream that they were given."""

    def __init__(self) -> None:
        self._stream = call("cuStreamCreate", _NON_BLOCKING)
        self.handle = int(self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two of device memory and pinned host memory."""
        call("cuMemcpyAsync", destination, source, size, self._stream)

    def clear(self, address: int, size: int) -> None:
        call("cuMemsetD8Async", address, 0, size, self._stream)

    def record(self, event: Event) -> None:
        call("cuEventRecord", event.handle, self._stream)

    def wait_for(self, event: Event) -> None:
        call("cuStreamWaitEvent", self._stream, event.handle, 0)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self._stream)

    def captured(self, enqueue: Callable[[], bool]) -> Callable[[], None] | None:
        """A call that replays what `enqueue` queues, as one launch. None if a graph cannot hold that work."""
        # Thread-local, so that a feed's threads may go on allocating.
        mode = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            is_whole = enqueue()
        finally:
            status, graph = bindings().cuStreamEndCapture(self._stream)
        if status.name != "CUDA_SUCCESS":
            return None
        try:
            if not is_whole:
                return None
            executable = call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)
        replay = functools.partial(call, "cuGraphLaunch", executable, self._stream)
        release_with(replay, "cuGraphExecDestroy", executable)
        return replay
