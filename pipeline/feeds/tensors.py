"""Loaders for training, which yield channels-last tensors on the model's device."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from pipeline.data.dataset import Indices
from pipeline.feeds.base import CudaImages, Feed
from pipeline.images.augmentation import AugmentParams, select


class TensorFeed(Protocol):
    def tensors(self, order: Indices, augment: AugmentParams | None = None) -> Iterator[Tensor]:
        """Make one pass over `order`, in batches. `augment` has a row for each position in it."""


class Preloaded:
    """Repeats a feed's first batch from the device, to time training with no cost of data loading."""

    def __init__(self, feed: TensorFeed, batch_size: int) -> None:
        self._feed = feed
        self._batch_size = batch_size
        self._batch: Tensor | None = None

    def tensors(self, order: Indices, augment: AugmentParams | None = None) -> Iterator[Tensor]:
        if self._batch is None:
            first = slice(self._batch_size)
            (self._batch,) = self._feed.tensors(order[first], select(augment or {}, first))
        for start in range(0, len(order), self._batch_size):
            yield self._batch[: len(order) - start]


class StreamingLoader:
    """Turns a feed's batches into tensors as they are decoded."""

    def __init__(self, feed: Feed, device: torch.device) -> None:
        self._feed = feed
        self._device = device
        feed.channels_last = device.type == "cpu"

    def tensors(self, order: Indices, augment: AugmentParams | None = None) -> Iterator[Tensor]:
        layout = torch.channels_last
        for batch in self._feed.batches(order, augment):
            images = batch.checked_images()
            if isinstance(images, CudaImages):
                copy = from_dlpack(images.owner).clone(memory_format=layout)
                copied = torch.cuda.current_stream(self._device).record_event()
                yield copy
                copied.synchronize()  # DALI reuses the buffer once it is released
            elif self._device.type == "cuda":  # from pinned memory, a copy does not wait for the last step
                on_device = torch.from_numpy(images).pin_memory().to(self._device, non_blocking=True)
                yield on_device.contiguous(memory_format=layout)
            else:
                yield torch.from_numpy(images).contiguous(memory_format=layout)
