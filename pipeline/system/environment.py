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
    """The installed version of a library under any of its names, or None."""
    return next(filter(None, map(distribution_version, DISTRIBUTIONS.get(library, (library,)))), None)


def is_older(library: str, than: tuple[int, ...]) -> bool:
    return tuple(map(int, re.findall(r"\d+", version(library) or "0")[: len(than)])) < than


def versions(*libraries: str) -> dict[str, str | None]:
    return {"pipe": pipeline.__version__} | {library: version(library) for library in libraries}


def usable_cpus() -> int:
    """How many logical CPUs this process may keep busy, given its affinity and a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroups.cpu_quota()
    # Rounded down: threads that outrun a quota are all stopped until its next period.
    return allowed if quota is None else min(allowed, max(1, int(quota)))


def default_threads() -> int:
    """One thread for each physical core: two that share a core's vector units slow each other."""
    return min(usable_cpus(), _usable_cores() or psutil.cpu_count(logical=False) or usable_cpus())


def _usable_cores() -> int | None:
    """Linux alone says which CPUs of the affinity mask are two threads of one core."""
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
    """Whether the CPU computes in bf16 itself. Emulated, it is slower than fp32."""
    return "avx512_bf16" in cpu_features()


def machine(described: dict[str, Any] | None = None) -> dict[str, Any]:
    """What must be equal for two speeds to be compared: of a result's environment, or else of this one."""
    found = described or _hardware()
    return {key: found.get(key) for key in ("cpu", "cpu_features", "cpus")} | {
        "gpus": [gpu["name"] for gpu in found["gpus"]]
    }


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
