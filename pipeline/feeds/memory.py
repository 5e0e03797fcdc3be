"""The memory feed: decodes each image once, and keeps it as bytes at the model's size."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import psutil

from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import BadInput
from pipeline.feeds.base import Batch
from pipeline.feeds.pillow import PillowFeed
from pipeline.preprocess import Pixels, Preprocess


def fits_in_memory(dataset: Dataset, preprocess: Preprocess) -> bool:
    return bool(len(dataset) * math.prod(preprocess.shape) <= psutil.virtual_memory().available / 2)


class MemoryFeed(PillowFeed):
    def _batches(self, groups: list[Indices]) -> Iterator[Batch]:
        pictures, unreadable = self._held
        for indices in groups:
            failed = {int(index): unreadable[index] for index in indices if index in unreadable}
            yield Batch(self.preprocess.normalise(pictures[indices]), indices, failed)

    @functools.cached_property
    def _held(self) -> tuple[Pixels, dict[int, str]]:
        if self.is_fitted:
            return np.asarray(self.dataset.images), {}
        count = len(self.dataset)
        if not fits_in_memory(self.dataset, self.preprocess):
            raise BadInput(f"{count:,} images do not fit in memory. Use --feed dali or --feed pillow.")
        held, unreadable = np.empty((count, *self.preprocess.size, 3), np.uint8), {}
        for indices, pictures, failed in self._pictures(np.array_split(np.arange(count), len(self))):
            held[indices] = pictures
            unreadable.update(failed)
        return held, unreadable
