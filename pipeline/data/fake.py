"""Seeded patches of colour with no labels, for timing and checking a model that has no data."""

import numpy as np

from pipeline.data.dataset import WHOLE, Data, Dataset

NAME = "fake"


def read() -> Data:
    patches = np.random.default_rng(0).integers(0, 256, size=(64, 8, 8, 3), dtype=np.uint8)
    pictures = patches.repeat(8, axis=1).repeat(8, axis=2)
    return Data(NAME, {WHOLE: lambda: Dataset(NAME, WHOLE, pictures)})
