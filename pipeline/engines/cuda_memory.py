"""GPU buffers and a stream for TensorRT, which brings neither: from pycuda if installed, else torch."""

import atexit
from typing import Any, Protocol

from numpy.typing import NDArray

from pipeline import environment
from pipeline.devices import Device
from pipeline.engines.pytorch import TorchEngine, torch_device


class CudaMemory(Protocol):
    name: str
    stream_handle: int

    def allocate(self, size: int) -> tuple[Any, int]:
        """A buffer of so many bytes, and its address."""

    def upload(self, buffer: Any, values: NDArray[Any]) -> None:
        """Queue a copy to the start of a buffer. `values` is contiguous."""

    def download(self, buffer: Any, values: NDArray[Any]) -> None:
        """Fill `values` from the start of a buffer, and wait for it."""

    def synchronise(self) -> None: ...


def require(device: Device) -> None:
    if not environment.version("pycuda"):
        TorchEngine.require(device)


def open_memory(device: Device) -> CudaMemory:
    """Also makes the device current, as TensorRT needs before it opens a plan."""
    return _FromPycuda(device) if environment.version("pycuda") else _FromTorch(device)


class _FromTorch:
    name = "torch"

    def __init__(self, device: Device) -> None:
        import torch

        self._torch, self._device = torch, torch_device(device)
        self._stream = torch.cuda.Stream(self._device)
        self.stream_handle: int = self._stream.cuda_stream

    def allocate(self, size: int) -> tuple[Any, int]:
        with self._torch.cuda.stream(self._stream):
            buffer = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        return buffer, buffer.data_ptr()

    def upload(self, buffer: Any, values: NDArray[Any]) -> None:
        with self._torch.cuda.stream(self._stream):
            buffer[: values.nbytes].copy_(self._torch.from_numpy(values.reshape(-1).view("uint8")))

    def download(self, buffer: Any, values: NDArray[Any]) -> None:
        with self._torch.cuda.stream(self._stream):
            self._torch.from_numpy(values.reshape(-1).view("uint8")).copy_(buffer[: values.nbytes])

    def synchronise(self) -> None:
        self._stream.synchronize()


class _FromPycuda:
    name = "pycuda"

    def __init__(self, device: Device) -> None:
        from pycuda import driver

        driver.init()
        # The primary context, which DALI and TensorRT use too. pycuda.autoinit would make another.
        driver.Device(device.index).retain_primary_context().push()
        atexit.register(driver.Context.pop)
        self._driver, self._stream = driver, driver.Stream()
        self.stream_handle: int = self._stream.handle

    def allocate(self, size: int) -> tuple[Any, int]:
        buffer = self._driver.mem_alloc(size)
        return buffer, int(buffer)

    def upload(self, buffer: Any, values: NDArray[Any]) -> None:
        self._driver.memcpy_htod_async(buffer, values, self._stream)

    def download(self, buffer: Any, values: NDArray[Any]) -> None:
        self._driver.memcpy_dtoh_async(values, buffer, self._stream)
        self.synchronise()

    def synchronise(self) -> None:
        self._stream.synchronize()
