"""Seeded patches of colour, for timing and checking a model that has no data."""

import numpy as np

from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.images.preprocessing import Pixels

NAME = "fake"


def read() -> DatasetSplits:
    return DatasetSplits(NAME, {ALL_SPLIT: lambda: Dataset(NAME, ALL_SPLIT, _pictures(64, seed=0))})


def with_labels() -> DatasetSplits:
    """For training, which needs labels. They mean nothing."""

    def split(name: str, count: int, seed: int) -> Dataset:
        return Dataset(NAME, name, _pictures(count, seed), np.arange(count) % 10, tuple("0123456789"))

    return DatasetSplits(
        NAME, {"train": lambda: split("train", 1280, 1), "val": lambda: split("val", 130, 2)}
    )


def _pictures(count: int, seed: int) -> Pixels:
    patches = np.random.default_rng(seed).integers(0, 256, size=(count, 8, 8, 3), dtype=np.uint8)
    return patches.repeat(8, axis=1).repeat(8, axis=2)
