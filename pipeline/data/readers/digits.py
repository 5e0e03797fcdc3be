"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI), 8 x 8 pixels each."""

from functools import partial

import numpy as np

from pipeline.data.dataset import Dataset, DatasetSplits, ranks_within_class

NAME = "digits"
# Which of every ten images of a digit go to each split. It uses no random numbers, so it never changes.
_POSITIONS = {"train": (0, 1, 3, 5, 6, 7, 8), "val": (2,), "test": (4, 9)}


def read() -> DatasetSplits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    gray = np.round(digits.images * (255 / 16)).astype(np.uint8)
    pixels = np.repeat(gray[..., None], 3, axis=-1)
    targets = digits.target.astype(np.int64)
    positions = ranks_within_class(targets) % 10

    def split(name: str) -> Dataset:
        in_split = np.isin(positions, _POSITIONS[name])
        return Dataset(NAME, name, pixels[in_split], targets[in_split], tuple("0123456789"))

    return DatasetSplits(NAME, {name: partial(split, name) for name in _POSITIONS}, mirror=False)
