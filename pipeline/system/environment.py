"""What this machine has: processor, memory and package versions. Imports none of the packages."""

import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

import pipeline
from pipeline.system import cgroups
from pipeline.system.devices import nvidia_gpus

# Libraries that are published under several names.
DISTRIBUTIONS = {
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime-directml", "onnxruntime"),
    "dali": ("nvidia-dali-cuda120", "nvidia-dali-cuda130"),
    "tensorrt": ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
    "tensorrt_rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"),
}
_REPORTED = (
    "torch",
    "torchvision",
    "timm",
    "onnx",
    "onnxscript",
    "numpy",
    "pillow",
    "openvino",
    *DISTRIBUTIONS,
)
_TOPOLOGY = Path("/sys/devices/system/cpu")
_CPU_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm")


@functools.cache
def distribution_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def version(library: str) -> str | None:
    """Return the installed version of a library under any of its names, or None."""
    for name in DISTRIBUTIONS.get(library, (library,)):
        installed = distribution_version(name)
        if installed:
            return installed
    return None


def is_older(library: str, than: tuple[int, ...]) -> bool:
    numbers = re.findall(r"\d+", version(library) or "0")
    return tuple(map(int, numbers[: len(than)])) < than


def versions(*libraries: str) -> dict[str, str | None]:
    return {"pipe": pipeline.__version__} | {library: version(library) for library in libraries}


def usable_cpus() -> int:
    """Return how many logical CPUs this process may use, given its affinity and a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroups.cpu_quota()
    # Rounded down: threads that exceed a quota are all throttled until its next period.
    return allowed if quota is None else min(allowed, max(1, int(quota)))


def total_memory() -> int:
    """Return the machine's memory in bytes, or a container's limit if that is lower."""
    total = int(psutil.virtual_memory().total)
    return min(total, cgroups.memory_limit() or total)


def available_memory() -> int:
    """Return how many more bytes this process may use, given the machine and a container's limit."""
    available = int(psutil.virtual_memory().available)
    under_limit = cgroups.free_memory()
    return available if under_limit is None else min(available, under_limit)


def default_threads() -> int:
    """Return one thread for each physical core. Two that share a core's vector units slow each other."""
    return min(usable_cpus(), _usable_cores() or psutil.cpu_count(logical=False) or usable_cpus())


def _usable_cores() -> int | None:
    """Count the physical cores in the affinity mask. Only Linux reports which CPUs share a core."""
    try:
        folders = (_TOPOLOGY / f"cpu{cpu}/topology" for cpu in os.sched_getaffinity(0))
        return len({(folder / "thread_siblings_list").read_text() for folder in folders})
    except (AttributeError, OSError):
        return None


def _cpuinfo(key: str) -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(rf"^(?:{key})\s*: (.*)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return match[1] if match else ""


def cpu_name() -> str:
    if sys.platform == "darwin":  # where every Apple chip is otherwise "arm"
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
            ).strip()
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_features() -> list[str]:
    flags = _cpuinfo("flags|Features").split()
    return [feature for feature in _CPU_FEATURES if feature in flags]


def has_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Emulated bf16 is slower than fp32."""
    return "avx512_bf16" in cpu_features()


def machine(described: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return what must be equal for two speeds to be comparable, from a result's environment or this one."""
    hardware = described or _hardware()
    identity = {key: hardware.get(key) for key in ("cpu", "cpu_features", "cpus")}
    return identity | {"gpus": [gpu["name"] for gpu in hardware["gpus"]]}


def _hardware() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cpu_features": cpu_features(),
        "cpus": usable_cpus(),
        "memory_mb": psutil.virtual_memory().total // 10**6,
        "gpus": [asdict(gpu) for gpu in nvidia_gpus()],
    }


def describe() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        **_hardware(),
        "versions": versions(*_REPORTED),
    }
