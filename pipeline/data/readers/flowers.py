"""Oxford Flowers-102 (Nilsback and Zisserman): `jpg/`, with labels and splits in two MATLAB files."""

from functools import partial
from pathlib import Path

import numpy as np

from pipeline.archives import tree
from pipeline.data.dataset import Dataset, DatasetSplits, Indices
from pipeline.errors import BadInput, summarize

_LABELS = "imagelabels.mat"
_SPLITS = "setid.mat"
_SPLIT_KEYS = {"train": "trnid", "val": "valid", "test": "tstid"}


def read(root: Path) -> DatasetSplits | None:
    present = {name: tree.exists(root / name) for name in (_LABELS, _SPLITS, "jpg")}
    if not (present[_LABELS] or present[_SPLITS]):
        return None
    if not all(present.values()):
        missing = " or ".join(name for name, exists in present.items() if not exists)
        raise BadInput(f"{root} looks like Flowers-102, but has no {missing}. Add it, or use flowers102.")
    return DatasetSplits(str(root), {split: partial(_read_split, root, split) for split in _SPLIT_KEYS})


def _read_split(root: Path, split: str) -> Dataset:
    from torchvision.datasets import Flowers102  # the data set itself only numbers its classes

    classes = tuple(Flowers102.classes)
    labels = _read_numbers(root / _LABELS, "labels", len(classes))
    numbers = np.sort(_read_numbers(root / _SPLITS, _SPLIT_KEYS[split], len(labels)))
    paths = [root / "jpg" / f"image_{number:05}.jpg" for number in numbers]
    missing = [path for path in paths if not tree.is_file(path)]
    if missing:
        raise BadInput(
            f"{root / 'jpg'} lacks {len(missing):,} of the {split} images, such as {missing[0].name}. "
            "Unpack 102flowers.tgz again."
        )
    return Dataset(str(root), split, list(map(str, paths)), labels[numbers - 1] - 1, classes)


def _read_numbers(path: Path, key: str, highest: int) -> Indices:
    """Read one variable of a MATLAB file, whose values must run from 1 to `highest`."""
    from scipy.io import loadmat

    try:
        with tree.open_file(path) as file:
            numbers: Indices = loadmat(file, variable_names=[key])[key].astype(np.int64).ravel()
    except Exception as error:  # a damaged file can raise nearly anything
        raise BadInput(f"Cannot read '{key}' from {path} ({summarize(error)}). Download it again.") from error
    if not np.isin(numbers, range(1, highest + 1)).all():
        raise BadInput(f"'{key}' in {path} has numbers outside 1 to {highest:,}. Download it again.")
    return numbers
