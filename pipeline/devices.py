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
        match = re.fullmatch(r"cpu|(cuda|dml)(?::(\d+))?", text)
        if not match:
            raise BadInput(f"Unknown device '{text}'. Choose from auto, cpu, cuda[:N], dml[:N].")
        return cls(match[1] or "cpu", int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind


CPU = Device("cpu")
CUDA = Device("cuda")
DML = Device("dml")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_mb: int
    cuda_driver: str
    """The newest CUDA version that the driver supports."""


@functools.cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    """The GPUs as CUDA numbers them. Unlike NVML, the driver API honours CUDA_VISIBLE_DEVICES."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return ()
    count, version = ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    driver = f"{version.value // 1000}.{version.value % 1000 // 10}"
    gpus = []
    for index in range(count.value):
        handle, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(handle), index)
        cuda.cuDeviceGetName(name, len(name), handle)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        gpus.append(Gpu(name.value.decode(), memory.value // 10**6, driver))
    return tuple(gpus)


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
    """The environment in which a child process sees `device` as its one GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[device.index] if visible else str(device.index)}
