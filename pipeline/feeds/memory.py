"""The memory feed for engines: decodes each image once, and keeps it as bytes at the model's size."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from pipeline import events
from pipeline.errors import BadInput
from pipeline.feeds.base import Batch, BatchRequest, Feed, is_fitted
from pipeline.feeds.pillow import PillowFeed
from pipeline.images.preprocessing import UINT8, Pixels
from pipeline.images.reading import UnreadableImage
from pipeline.system import environment


class MemoryFeed(Feed):
    def _batches(self, requests: list[BatchRequest]) -> Iterator[Batch]:
        all_pixels, all_unreadable = self._decoded
        for indices, augment in requests:
            assert not augment, "training uses DeviceCachedLoader"
            unreadable = {int(index): all_unreadable[index] for index in indices if index in all_unreadable}
            pixels = all_pixels[indices]
            images = pixels if self.input_type == UINT8 else self.preprocess.normalize(pixels)
            yield Batch(images, indices, unreadable)

    @functools.cached_property
    def _decoded(self) -> tuple[Pixels, dict[int, UnreadableImage]]:
        if is_fitted(self.dataset, self.preprocess):
            return np.asarray(self.dataset.images), {}
        count = len(self.dataset)
        if count * math.prod(self.preprocess.shape) > environment.available_memory() / 2:
            raise BadInput(f"{count:,} images do not fit in memory. Use --feed dali or --feed pillow.")
        pixels = np.empty((count, *self.preprocess.size, 3), np.uint8)
        unreadable = {}
        source = PillowFeed(self.dataset, self.preprocess, self.batch_size, self.device, self.workers)
        source.input_type = UINT8
        for batch in source.batches():
            events.heartbeat()
            pixels[batch.indices] = np.asarray(batch.images)
            unreadable.update(batch.unreadable)
        return pixels, unreadable
