"""The one interface of every engine. An engine runs batches and owns no clock."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pipeline.bundle import Bundle
from pipeline.devices import Device
from pipeline.feeds import Images
from pipeline.preprocess import Floats

DEFAULT_BATCH_SIZE = 32
MAX_BATCH_SIZE = 65536


@dataclass(frozen=True)
class Setting:
    engine: str
    device: Device
    precision: str
    batch_size: int = DEFAULT_BATCH_SIZE
    """The largest batch. Smaller ones run too."""
    threads: int | None = None

    def __str__(self) -> str:
        return f"{self.engine} {self.precision} on {self.device}"


class Engine(ABC):
    """The class answers what can run, and imports no back end. An instance runs it."""

    reads: ClassVar[Literal["weights", "onnx", "plan"]]
    precisions: ClassVar[dict[str, tuple[str, ...]]]
    """For each kind of device that the engine serves, the precisions that make sense there."""
    unusual: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Pairs of device kind and precision that work, but run only when asked for."""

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

    def infer(self, images: Images) -> Floats:
        self.put(images)
        self.run()
        return self.logits()
