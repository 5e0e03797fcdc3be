"""Finds installation problems that keep this machine from using its GPU, without importing a framework."""

import importlib.util
import re
from pathlib import Path

from pipeline.system import environment
from pipeline.system.devices import nvidia_gpus

# The file in which each package records the CUDA version that it was built for.
_BUILD_INFO_FILES = {"torch": "version.py", "onnxruntime": "capi/build_and_package_info.py"}
_CUDA_LIBRARIES = ("torch", "onnxruntime", "tensorrt", "tensorrt_rtx", "dali")
_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
# Compute capabilities.
_TURING = 7.5
_BLACKWELL = 10.0


def cuda_of(library: str) -> int | None:
    """Return the major version of CUDA that the installed build needs, or None if it has no CUDA."""
    if library in _BUILD_INFO_FILES:
        match = re.search(r"^cuda\w*(?::.*)? = ['\"](\d+)", _build_info(library), re.MULTILINE)
    else:
        match = re.search(r"-cu(?:da)?(\d\d)", " ".join(_installed_distributions(library)))
    return int(match[1]) if match else None


def faults() -> dict[str, str | None]:
    """Return, for each check, the problem and its remedy, or None if it passed."""
    checks = {f"{library} package": _package_conflict(library) for library in ("onnxruntime", "dali")}
    if nvidia_gpus():
        driver_faults = map(_driver_fault, _CUDA_LIBRARIES)
        checks["driver"] = next(filter(None, driver_faults), None)
        checks["torch build"] = _cpu_only_torch()
    return checks


def torch_fault() -> str | None:
    """Return why torch cannot use this machine's GPU, or None if it can."""
    return _cpu_only_torch() or _driver_fault("torch")


def _build_info(library: str) -> str:
    spec = importlib.util.find_spec(library)
    if not spec or not spec.origin:
        return ""
    path = Path(spec.origin).parent / _BUILD_INFO_FILES[library]
    return path.read_text() if path.is_file() else ""


def _installed_distributions(library: str) -> list[str]:
    return list(filter(environment.distribution_version, environment.DISTRIBUTIONS[library]))


def _package_conflict(library: str) -> str | None:
    names = _installed_distributions(library)
    if len(names) < 2:
        return None
    return (
        f"{' and '.join(names)} are installed together, and overwrite one another. Run "
        f"`pip uninstall {' '.join(names)}`, then `pip install {names[0]}`."
    )


def _cpu_only_torch() -> str | None:
    if cuda_of("torch"):
        return None
    gpu = nvidia_gpus()[0]
    capability = float(gpu.compute_capability)
    needs_cuda_13 = capability >= _BLACKWELL
    supports_cuda_13 = float(gpu.cuda_driver) >= 13 and capability >= _TURING
    index = "cu130" if needs_cuda_13 or supports_cuda_13 else "cu126"
    return (
        f"This torch is built for CPUs only, so it cannot use the {gpu.name}. Run `pip install "
        f"--force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{index}`."
    )


def _driver_fault(library: str) -> str | None:
    needed = cuda_of(library) or 0
    gpu = nvidia_gpus()[0]
    capability = float(gpu.compute_capability)
    if needed > float(gpu.cuda_driver):
        remedy = "Update it"
        if needed in _OLDEST_DRIVERS:
            remedy += f" to {_OLDEST_DRIVERS[needed]} or newer"
        if capability < _BLACKWELL:
            remedy += ", or install the CUDA 12 builds that docs/gpu.md lists"
        return (
            f"{library} is built for CUDA {needed}, and the driver is too old: it supports "
            f"{gpu.cuda_driver}. {remedy}."
        )
    if needed >= 13 and capability < _TURING:
        return (
            f"{library} is built for CUDA {needed}, which has dropped GPUs as old as the {gpu.name}. "
            "Install the CUDA 12 builds that docs/gpu.md lists."
        )
    return None
