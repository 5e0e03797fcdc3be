"""Buffers on the GPU, and pinned ones on the host."""

import ctypes
import math
import sys
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.system import environment
from pipeline.system.cuda import driver
from pipeline.system.devices import Device


@dataclass(frozen=True)
class Buffer:
    address: int
    size: int
    owner: Any = None
    """The allocator's own object, which keeps the memory alive."""


class Allocator(Protocol):
    name: str

    def allocate(self, size: int) -> Buffer: ...


def allocator_for(device: Device) -> Allocator:
    """Return torch's allocator if torch already uses the GPU, else pycuda's, else the driver's."""
    torch = sys.modules.get("torch")  # importing it only for this would take seconds
    if torch and torch.cuda.is_initialized():
        return TorchAllocator(device)
    return PycudaAllocator(device) if environment.version("pycuda") else DriverAllocator()


class TorchAllocator:
    name = "torch"

    def __init__(self, device: Device) -> None:
        self._device = f"cuda:{device.index}"

    def allocate(self, size: int) -> Buffer:
        import torch

        tensor = torch.empty(size, dtype=torch.uint8, device=self._device)
        torch.cuda.synchronize(self._device)  # a cached block may still be in use on torch's own stream
        return Buffer(tensor.data_ptr(), size, tensor)


class PycudaAllocator:
    name = "pycuda"

    def __init__(self, device: Device) -> None:
        from pycuda import driver as pycuda

        pycuda.init()
        # pycuda.autoinit would make a context of its own, whose memory DALI could not share.
        self._context = pycuda.Device(device.index).retain_primary_context()
        self._pycuda = pycuda

    def allocate(self, size: int) -> Buffer:
        self._context.push()
        try:
            allocation = self._pycuda.mem_alloc(size)
        finally:  # pycuda aborts the process if a thread ends with a context pushed
            self._pycuda.Context.pop()
        return Buffer(int(allocation), size, allocation)


class DriverAllocator:
    name = "driver"

    def allocate(self, size: int) -> Buffer:
        pointer = driver.call("cuMemAlloc", size)
        buffer = Buffer(int(pointer), size)
        driver.release_with(buffer, "cuMemFree", pointer)
        return buffer


def pinned(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Allocate an array in page-locked host memory, which asynchronous copies need."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    address = int(driver.call("cuMemHostAlloc", size, 0))
    memory = (ctypes.c_byte * size).from_address(address)
    driver.release_with(memory, "cuMemFreeHost", address)
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)
