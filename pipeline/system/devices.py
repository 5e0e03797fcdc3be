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


CPU, CUDA, DML, WEBGPU = DEVICES = (Device("cpu"), Device("cuda"), Device("dml"), Device("webgpu"))
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
"""At 0, this variable turns TF32 off in all of NVIDIA's libraries."""
_MAJOR, _MINOR = 75, 76  # the driver's numbers for the two parts of a compute capability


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
    """The GPUs as CUDA numbers them. Unlike NVML, the driver API honours CUDA_VISIBLE_DEVICES."""
    count, version = ctypes.c_int(), ctypes.c_int()
    if not (cuda := _driver()) or cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    driver = f"{version.value // 1000}.{version.value % 1000 // 10}"
    gpus = []
    for index in range(count.value):
        handle, memory, name = _handle(cuda, index), ctypes.c_size_t(), ctypes.create_string_buffer(256)
        major, minor = ctypes.c_int(), ctypes.c_int()
        cuda.cuDeviceGetName(name, len(name), handle)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, handle)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, handle)
        gpus.append(Gpu(name.value.decode(), memory.value // 10**6, driver, f"{major.value}.{minor.value}"))
    return tuple(gpus)


def bus_id(device: Device) -> str:
    require_gpu(device, "NVML")
    cuda, found = _driver(), ctypes.create_string_buffer(32)
    assert cuda
    cuda.cuDeviceGetPCIBusId(found, len(found), _handle(cuda, device.index))
    return found.value.decode()


def _handle(cuda: ctypes.CDLL, index: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), index)
    return handle


def require_gpu(device: Device, who: str) -> Gpu:
    gpus = nvidia_gpus()
    if not gpus:
        raise Unavailable(
            f"{who} needs an NVIDIA GPU to run, and none is visible here. If there is one, check the "
            "driver with `nvidia-smi`."
        )
    if device.index >= len(gpus):
        raise Unavailable(f"There is no {device}. Use cuda:0 to cuda:{len(gpus) - 1}.")
    return gpus[device.index]


def only_visible(device: Device) -> dict[str, str]:
    """The environment in which a process sees `device` as its one GPU, or none if there is no such GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = str(device.index) if visible is None else "".join(visible.split(",")[device.index :][:1])
    return {"CUDA_VISIBLE_DEVICES": chosen or "-1"}
