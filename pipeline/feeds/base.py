"""What every feed gives: batches of images, each image exactly once, in the order asked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from pipeline import events
from pipeline.data.dataset import Dataset, Indices
from pipeline.images.augmentation import AugmentParams, select
from pipeline.images.preprocessing import FLOAT32, Floats, Pixels, Preprocess
from pipeline.images.reading import UnreadableImage
from pipeline.system.devices import Device

T = TypeVar("T")


@dataclass(frozen=True)
class CudaImages:
    """A dense batch in GPU memory, completely written."""

    address: int
    shape: tuple[int, ...]
    owner: Any
    """DALI's tensor, which speaks DLPack. Hold it until the GPU has read it: DALI then reuses the memory."""

    def to_host(self) -> Floats | Pixels:
        return np.array(self.owner.as_cpu())


Images = Floats | Pixels | CudaImages


@dataclass(frozen=True)
class Batch:
    images: Images
    indices: Indices
    unreadable: dict[int, UnreadableImage] = field(default_factory=dict)
    """By index in the data set, why a blank picture stands in for an image."""

    def checked(self) -> Self:
        """Itself, provided that every image could be read."""
        if self.unreadable:
            raise next(iter(self.unreadable.values()))
        return self

    def whole(self) -> Images:
        return self.checked().images


class Group(NamedTuple):
    """What one batch is to hold."""

    indices: Indices
    draws: AugmentParams


def is_fitted(dataset: Dataset, preprocess: Preprocess) -> bool:
    """Whether the pictures are in memory at the model's size already, as CIFAR's are."""
    same_size = not isinstance(dataset.images, list) and dataset.images.shape[1:3] == preprocess.size
    return same_size and preprocess.crop_fraction == 1


def in_threads(work: Callable[[int], T], indices: Sequence[int], workers: int, activity: str) -> list[T]:
    pool = ThreadPoolExecutor(workers)
    try:
        return list(events.track(pool.map(work, indices), activity, len(indices)))
    finally:  # so that an interrupt does not wait for the rest
        pool.shutdown(cancel_futures=True)


class Feed(ABC):
    def __init__(
        self, dataset: Dataset, preprocess: Preprocess, batch_size: int, device: Device, workers: int
    ) -> None:
        self.dataset = dataset
        self.preprocess = preprocess
        self.batch_size = batch_size
        self.device = device
        self.workers = workers
        self.channels_last = False
        """Whether a batch on the host may be a view of NHWC memory. Set it before the first pass."""
        self.input_type = FLOAT32
        """Set it before the first pass."""
        self.decoder_failures = 0
        """How often its own decoder gave up, so that Pillow had to take a few batches."""

    @staticmethod  # noqa: B027 (most feeds need nothing)
    def require() -> None:
        """Raise Unavailable if its library is not installed."""

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    @property
    def decodes_on(self) -> str:
        return "cpu"

    def batches(self, order: Indices | None = None, draws: AugmentParams | None = None) -> Iterator[Batch]:
        """One pass over `order`, or over every image. The last batch may be short; none is padded.

        `draws` augments the images, and has a row for each place in the order.
        """
        order = np.arange(len(self.dataset)) if order is None else order
        parts = (slice(at, at + self.batch_size) for at in range(0, len(order), self.batch_size))
        return self._batches([Group(order[part], select(draws or {}, part)) for part in parts])

    @abstractmethod
    def _batches(self, groups: list[Group]) -> Iterator[Batch]: ...
