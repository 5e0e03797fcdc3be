"""The memory feed for engines: decodes each image once, and keeps it as bytes at the model's size."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import psutil

from pipeline import events
from pipeline.errors import BadInput
from pipeline.feeds.base import Batch, Feed, Group, is_fitted
from pipeline.feeds.pillow import PillowFeed
from pipeline.images.preprocessing import UINT8, Pixels
from pipeline.images.reading import UnreadableImage


class MemoryFeed(Feed):
    def _batches(self, groups: list[Group]) -> Iterator[Batch]:
        pictures, unreadable = self._held
        for indices, draws in groups:
            assert not draws, "training holds its images in a Resident"
            failed = {int(index): unreadable[index] for index in indices if index in unreadable}
            picked = pictures[indices]
            yield Batch(
                picked if self.input_type == UINT8 else self.preprocess.normalize(picked), indices, failed
            )

    @functools.cached_property
    def _held(self) -> tuple[Pixels, dict[int, UnreadableImage]]:
        if is_fitted(self.dataset, self.preprocess):
            return np.asarray(self.dataset.images), {}
        count = len(self.dataset)
        if count * math.prod(self.preprocess.shape) > psutil.virtual_memory().available / 2:
            raise BadInput(f"{count:,} images do not fit in memory. Use --feed dali or --feed pillow.")
        held, unreadable = np.empty((count, *self.preprocess.size, 3), np.uint8), {}
        source = PillowFeed(self.dataset, self.preprocess, self.batch_size, self.device, self.workers)
        source.input_type = UINT8
        for batch in source.batches():
            events.heartbeat()
            held[batch.indices] = np.asarray(batch.images)
            unreadable.update(batch.unreadable)
        return held, unreadable
