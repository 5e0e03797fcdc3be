"""Seeded patches of colour, for timing and checking a model that has no data."""

from functools import partial

import numpy as np

from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.images.preprocessing import Pixels

NAME = "fake"


def read() -> DatasetSplits:
    return DatasetSplits(NAME, {ALL_SPLIT: lambda: Dataset(NAME, ALL_SPLIT, _random_images(64, seed=0))})


def with_labels() -> DatasetSplits:
    """Return fake data with meaningless labels, for timing a training run."""

    def split(name: str, count: int, seed: int) -> Dataset:
        return Dataset(NAME, name, _random_images(count, seed), np.arange(count) % 10, tuple("0123456789"))

    readers = {
        "train": partial(split, "train", count=1280, seed=1),
        "val": partial(split, "val", count=130, seed=2),
    }
    return DatasetSplits(NAME, readers)


def _random_images(count: int, seed: int) -> Pixels:
    patches = np.random.default_rng(seed).integers(0, 256, size=(count, 8, 8, 3), dtype=np.uint8)
    return patches.repeat(8, axis=1).repeat(8, axis=2)
