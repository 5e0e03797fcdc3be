"""The one interface of every engine. An engine runs batches and owns no clock."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline import environment
from pipeline.bundle import Bundle
from pipeline.devices import Device
from pipeline.feeds import CudaImages, Images
from pipeline.preprocess import FLOAT32, Floats

DEFAULT_BATCH_SIZE = 32
MAX_BATCH_SIZE = 65536
PRECISIONS = ("fp32", "fp16", "bf16", "int8")


@dataclass(frozen=True)
class Setting:
    engine: str
    device: Device
    precision: str
    batch_size: int = DEFAULT_BATCH_SIZE
    """The largest batch. Smaller ones run too."""
    threads: int | None = None
    """Over all streams."""
    streams: int = 1
    """How many batches run at once."""
    input_type: str = FLOAT32
    brief: bool = False
    """So few images will follow that a quick start is worth more than a quick run."""

    def __str__(self) -> str:
        return f"{self.engine} {self.precision} on {self.device}"

    @property
    def threads_per_stream(self) -> int:
        return max(1, (self.threads or environment.default_threads()) // self.streams)


def padded(images: Images, size: int) -> Images:
    """For an engine that keeps to one shape: blank images fill a short batch up."""
    if images.shape[0] >= size:
        return images
    on_host: NDArray[Any] = images.to_host() if isinstance(images, CudaImages) else images
    return np.pad(on_host, [(0, size - len(on_host)), (0, 0), (0, 0), (0, 0)])


class Engine(ABC):
    """The class answers what can run, and imports no back end. An instance runs it."""

    reads: ClassVar[Literal["weights", "onnx", "plan"]]
    precisions: ClassVar[dict[str, tuple[str, ...]]]
    """For each kind of device that the engine serves, the precisions that make sense there."""
    unusual: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Pairs of device kind and precision that work, but run only when asked for."""
    target: ClassVar[str] = "cpu"
    """Which form of int8 it runs."""
    by_default: ClassVar[bool] = True
    """If not, it runs only when it is named."""
    has_streams: ClassVar[tuple[str, ...]] = ()
    """The kinds of device on which it gives a `twin`."""
    library: ClassVar[str]
    """The package whose version bears on its speed."""

    @abstractmethod
    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        self.options: dict[str, Any] = {}
        """What a reader of its figures must know about how it ran."""

    @staticmethod
    @abstractmethod
    def best_device() -> Device:
        """What `--device auto` means."""

    @staticmethod
    @abstractmethod
    def require(device: Device) -> None:
        """Raise Unavailable where a look at the machine shows that it cannot run."""

    @abstractmethod
    def put(self, images: Images) -> None:
        """Place a batch on the device. It stays there for any number of runs."""

    @abstractmethod
    def run(self) -> None:
        """Compute the logits of the batch in place, and return only when the device has finished."""

    @abstractmethod
    def logits(self) -> Floats:
        """The last run's logits, in host memory that is the caller's to keep."""

    def twin(self) -> "Engine":
        """Another stream of the same model, which another thread may run at the same time."""
        raise NotImplementedError

    def infer(self, images: Images) -> Floats:
        self.put(images)
        self.run()
        return self.logits()
