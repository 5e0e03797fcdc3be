"""Device names, and the NVIDIA GPUs behind them, found without importing a framework."""

import ctypes
import functools
import os
import re
import sys
from dataclasses import dataclass

from pipeline.errors import BadInput, Unavailable


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @classmethod
    def parse(cls, text: str) -> "Device":
        match = re.fullmatch(r"(cpu|webgpu)|(cuda|dml)(?::([0-9]{1,4}))?", text)
        if not match:
            raise BadInput(f"Unknown device '{text}'. Choose from auto, cpu, cuda[:N], dml[:N], webgpu.")
        return cls(match[1] or match[2], int(match[3] or 0))

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind


CPU = Device("cpu")
CUDA = Device("cuda")
DML = Device("dml")
WEBGPU = Device("webgpu")
DEVICES = (CPU, CUDA, DML, WEBGPU)
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
"""At 0, this variable turns TF32 off in all of NVIDIA's libraries."""
# The driver's attribute numbers for the two parts of a compute capability.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_mb: int
    cuda_driver: str
    """The newest CUDA version that the driver supports."""
    compute_capability: str


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


@functools.cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    """Return the GPUs in CUDA's order. Unlike NVML, the driver API honours CUDA_VISIBLE_DEVICES."""
    cuda = _driver()
    count = ctypes.c_int()
    # Each driver call returns 0 on success.
    if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    cuda_driver = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return tuple(_describe_gpu(cuda, index, cuda_driver) for index in range(count.value))


def _describe_gpu(cuda: ctypes.CDLL, index: int, cuda_driver: str) -> Gpu:
    handle = _handle(cuda, index)
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGetName(name, len(name), handle)
    memory = ctypes.c_size_t()
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
    major = ctypes.c_int()
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, handle)
    minor = ctypes.c_int()
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, handle)
    return Gpu(name.value.decode(), memory.value // 10**6, cuda_driver, f"{major.value}.{minor.value}")


def bus_id(device: Device) -> str:
    """Return the GPU's PCI bus id."""
    require_gpu(device, "NVML")
    cuda = _driver()
    assert cuda
    buffer = ctypes.create_string_buffer(32)
    cuda.cuDeviceGetPCIBusId(buffer, len(buffer), _handle(cuda, device.index))
    return buffer.value.decode()


def _handle(cuda: ctypes.CDLL, index: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), index)
    return handle


def require_gpu(device: Device, needed_by: str) -> Gpu:
    gpus = nvidia_gpus()
    if not gpus:
        raise Unavailable(
            f"{needed_by} needs an NVIDIA GPU to run, and none is visible here. If there is one, check the "
            "driver with `nvidia-smi`."
        )
    if device.index >= len(gpus):
        raise Unavailable(f"There is no {device}. Use cuda:0 to cuda:{len(gpus) - 1}.")
    return gpus[device.index]


def only_visible(device: Device) -> dict[str, str]:
    """Return the environment in which a process sees only `device`, or no GPU if that one does not exist."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": str(device.index)}
    gpus = visible.split(",")
    chosen = gpus[device.index] if device.index < len(gpus) else ""
    return {"CUDA_VISIBLE_DEVICES": chosen or "-1"}
