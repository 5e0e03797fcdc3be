"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI), 8 x 8 pixels each."""

from functools import partial

import numpy as np

from pipeline.data.dataset import Dataset, DatasetSplits, ranks_within_class

NAME = "digits"
# Of every ten images of a digit, in the set's own order. No random numbers, so it never changes.
_PLACES = {"train": (0, 1, 3, 5, 6, 7, 8), "val": (2,), "test": (4, 9)}


def read() -> DatasetSplits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * (255 / 16)).astype(np.uint8)
    pictures, targets = np.repeat(grey[..., None], 3, axis=-1), digits.target.astype(np.int64)
    places = ranks_within_class(targets) % 10

    def split(name: str) -> Dataset:
        chosen = np.isin(places, _PLACES[name])
        return Dataset(NAME, name, pictures[chosen], targets[chosen], tuple("0123456789"))

    return DatasetSplits(NAME, {name: partial(split, name) for name in _PLACES}, mirror=False)
