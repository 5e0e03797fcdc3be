"""Faults of the install that stand between this machine and its GPU, found without importing a framework."""

import importlib.util
import re
from pathlib import Path

from pipeline.system import environment
from pipeline.system.devices import nvidia_gpus

# Where each package writes down the CUDA version that it was built for.
_BUILD_NOTES = {"torch": "version.py", "onnxruntime": "capi/build_and_package_info.py"}
_OLDEST_DRIVERS = {12: 525, 13: 580}
_TURING, _BLACKWELL = 7.5, 10.0


def cuda_of(library: str) -> int | None:
    """The major version of CUDA that the installed build needs. None for one that has no CUDA."""
    if library in _BUILD_NOTES:
        spec = importlib.util.find_spec(library)
        path = Path(spec.origin).parent / _BUILD_NOTES[library] if spec and spec.origin else None
        text = path.read_text() if path and path.is_file() else ""
        found = re.search(r"^cuda\w*(?::.*)? = ['\"](\d+)", text, re.MULTILINE)
    else:
        found = re.search(r"-cu(?:da)?(\d\d)", " ".join(_installed(library)))
    return int(found[1]) if found else None


def faults() -> dict[str, str | None]:
    """For each thing that is checked, its cause and remedy, or None if it is sound."""
    found = {f"{library} package": _clash(library) for library in ("onnxruntime", "dali")}
    if nvidia_gpus():
        causes = map(_driver_fault, ("torch", "onnxruntime", "tensorrt", "tensorrt_rtx", "dali"))
        found |= {"driver": next(filter(None, causes), None), "torch build": _cpu_torch()}
    return found


def torch_fault() -> str | None:
    """Why torch cannot use the GPU that is here."""
    return _cpu_torch() or _driver_fault("torch")


def _installed(library: str) -> list[str]:
    return list(filter(environment.distribution_version, environment.DISTRIBUTIONS[library]))


def _clash(library: str) -> str | None:
    if len(names := _installed(library)) < 2:
        return None
    return (
        f"{' and '.join(names)} are installed together, and overwrite one another. Run "
        f"`pip uninstall {' '.join(names)}`, then `pip install {names[0]}`."
    )


def _cpu_torch() -> str | None:
    if cuda_of("torch"):
        return None
    gpu = nvidia_gpus()[0]
    capability = float(gpu.compute_capability)
    index = (
        "cu130"
        if capability >= _BLACKWELL or (float(gpu.cuda_driver) >= 13 and capability >= _TURING)
        else "cu126"
    )
    return (
        f"This torch is built for CPUs only, so it cannot use the {gpu.name}. Run `pip install "
        f"--force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{index}`."
    )


def _driver_fault(library: str) -> str | None:
    needed, gpu = cuda_of(library) or 0, nvidia_gpus()[0]
    if needed > float(gpu.cuda_driver):
        wanted = f" to {_OLDEST_DRIVERS[needed]} or newer" if needed in _OLDEST_DRIVERS else ""
        other = ", or install the CUDA 12 builds that docs/gpu.md lists" * (
            float(gpu.compute_capability) < _BLACKWELL
        )
        return (
            f"{library} is built for CUDA {needed}, and the driver is too old: it supports "
            f"{gpu.cuda_driver}. Update it{wanted}{other}."
        )
    if needed >= 13 and float(gpu.compute_capability) < _TURING:
        return (
            f"{library} is built for CUDA {needed}, which has dropped GPUs as old as the {gpu.name}. "
            "Install the CUDA 12 builds that docs/gpu.md lists."
        )
    return None
