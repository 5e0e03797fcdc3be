"""Which of `tensorrt` and `tensorrt_rtx` is in use. A process may import only one of them."""

import functools
import importlib
import re
from typing import Any

from pipeline import environment
from pipeline.devices import Device, nvidia_gpus, require_gpu
from pipeline.errors import Unavailable, summarise


def installed() -> str | None:
    # tensorrt cannot even build without a GPU; tensorrt_rtx can.
    preferred = ("tensorrt", "tensorrt_rtx") if nvidia_gpus() else ("tensorrt_rtx", "tensorrt")
    return next(filter(environment.version, preferred), None)


def require() -> str:
    if name := installed():
        return name
    if nvidia_gpus():
        raise Unavailable("TensorRT is not installed. Run `pip install tensorrt`.")
    raise Unavailable(
        "TensorRT is not installed, and needs an NVIDIA GPU to run. To build engines without one, run "
        "`pip install tensorrt_rtx`."
    )


def target(device: Device) -> str:
    """Names the library, version and GPU that a plan built now would be bound to."""
    name = require()
    portable = name == "tensorrt_rtx" and not nvidia_gpus()
    gpu = "portable" if portable else require_gpu(device, "The tensorrt package").name
    return re.sub(r"[^a-z0-9_.]+", "-", f"{name}-{environment.version(name)}-{gpu}".lower()).strip("-")


@functools.cache
def load() -> tuple[Any, Any]:
    """The module, and the one logger of this process: TensorRT keeps the first that it is given."""
    name = require()
    try:
        trt: Any = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} does not load ({summarise(error)}). Install it again.") from error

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
