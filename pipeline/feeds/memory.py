"""The memory feed for engines: decodes each image once, and keeps it as bytes at the model's size."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import psutil

from pipeline.errors import BadInput
from pipeline.feeds.base import Batch, Group, is_fitted
from pipeline.feeds.pillow import PillowFeed
from pipeline.preprocess import Pixels


class MemoryFeed(PillowFeed):
    def _batches(self, groups: list[Group]) -> Iterator[Batch]:
        pictures, unreadable = self._held
        for indices, draws in groups:
            assert not draws, "training holds its images in a Resident"
            failed = {int(index): unreadable[index] for index in indices if index in unreadable}
            yield Batch(self.preprocess.normalise(pictures[indices]), indices, failed)

    @functools.cached_property
    def _held(self) -> tuple[Pixels, dict[int, str]]:
        if is_fitted(self.dataset, self.preprocess):
            return np.asarray(self.dataset.images), {}
        count = len(self.dataset)
        if count * math.prod(self.preprocess.shape) > psutil.virtual_memory().available / 2:
            raise BadInput(f"{count:,} images do not fit in memory. Use --feed dali or --feed pillow.")
        held, unreadable = np.empty((count, *self.preprocess.size, 3), np.uint8), {}
        groups = [Group(indices, {}) for indices in np.array_split(np.arange(count), len(self))]
        for indices, pictures, failed in self._pictures(groups):
            held[indices] = pictures
            unreadable.update(failed)
        return held, unreadable
