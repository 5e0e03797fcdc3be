"""Which of `tensorrt` and `tensorrt_rtx` is in use. A process may import only one of them."""

import functools
import importlib
import os
import platform
import re
from typing import Any

from pipeline.errors import Unavailable, summarize
from pipeline.system import environment
from pipeline.system.devices import TF32_OVERRIDE, Device, nvidia_gpus, require_gpu


def installed() -> str | None:
    """Return the name of the TensorRT package to use, or None if neither is installed."""
    # tensorrt cannot even build without a GPU; tensorrt_rtx can.
    preferred = ("tensorrt", "tensorrt_rtx") if nvidia_gpus() else ("tensorrt_rtx", "tensorrt")
    return next(filter(environment.version, preferred), None)


def require() -> str:
    name = installed()
    if name:
        return name
    if nvidia_gpus():
        raise Unavailable("TensorRT is not installed. Run `pip install tensorrt`.")
    raise Unavailable(
        "TensorRT is not installed, and needs an NVIDIA GPU to run. To build engines without one, run "
        "`pip install tensorrt_rtx`."
    )


def binding(device: Device) -> dict[str, str | None]:
    """Return everything that a plan built now would depend on. With no GPU, RTX builds a portable plan."""
    name = require()
    is_portable = name == "tensorrt_rtx" and not nvidia_gpus()
    gpu = None if is_portable else require_gpu(device, "The tensorrt package")
    return {
        "library": name,
        "version": environment.version(name),
        "gpu": gpu.name if gpu else None,
        "compute_capability": gpu.compute_capability if gpu else None,
        "platform": f"{platform.system()}-{platform.machine()}",
        # TensorRT refuses to run a plan that was built with another value of this variable.
        "tf32_override": os.environ.get(TF32_OVERRIDE),
    }


def target(device: Device) -> str:
    """Return the library, version and GPU in a form that suits a file name."""
    bound = binding(device)
    name = f"{bound['library']}-{bound['version']}-{bound['gpu'] or 'portable'}"
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-")


@functools.cache
def load() -> tuple[Any, Any]:
    """Return the module and this process's only logger. TensorRT keeps the first logger that it is given."""
    name = require()
    try:
        trt: Any = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} cannot be imported ({summarize(error)}). Install it again.") from error

    class Logger(trt.ILogger):
        """TensorRT fails by returning None or False, and gives the cause only to its logger."""

        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split()).rstrip("."))

        def cause(self) -> str:
            return self.errors[0] if self.errors else "it logged no reason"

    return trt, Logger()
