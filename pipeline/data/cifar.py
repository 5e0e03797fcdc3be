"""CIFAR-10 and CIFAR-100, as the official archives unpack."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.dataset import Data, Dataset
from pipeline.errors import BadInput, summarise

# The metadata file, the keys of its names and of the labels, and each split's files.
_VARIANTS = (
    ("batches.meta", "label_names", "labels", {"train": "data_batch_[1-5]", "test": "test_batch"}),
    ("meta", "fine_label_names", "fine_labels", {"train": "train", "test": "test"}),
)
_UNPACKED_NAMES = ("", "cifar-10-batches-py", "cifar-100-python")


def read(root: Path) -> Data | None:
    for folder in (root / name for name in _UNPACKED_NAMES):
        for meta, names_key, labels_key, patterns in _VARIANTS:
            batches = {split: sorted(filter(Path.is_file, folder.glob(p))) for split, p in patterns.items()}
            if not any(batches.values()):
                continue
            if not (folder / meta).is_file():
                raise BadInput(f"{folder} has CIFAR batches but no '{meta}'. Unpack the whole archive.")
            classes = tuple(_unpickle(folder / meta, names_key)[0])
            readers = {
                split: partial(_read_split, folder, split, paths, labels_key, classes)
                for split, paths in batches.items()
                if paths
            }
            return Data(str(folder), readers)
    return None


def _read_split(
    folder: Path, split: str, paths: list[Path], labels_key: str, classes: tuple[str, ...]
) -> Dataset:
    pictures, targets = [], []
    for path in paths:
        rows, labels = map(np.asarray, _unpickle(path, "data", labels_key))
        fits = rows.dtype == np.uint8 and rows.shape == (labels.size, 3 * 32 * 32)
        if not fits or not np.isin(labels, range(len(classes))).all():
            raise BadInput(f"{path} does not hold 32 x 32 images with a label each. Unpack it again.")
        pictures.append(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        targets.append(labels.astype(np.int64).ravel())
    images = np.ascontiguousarray(np.concatenate(pictures))
    return Dataset(str(folder), split, images, np.concatenate(targets), classes)


class _ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and refuses anything that could run code."""

    _ALLOWED = frozenset({
        ("numpy", "ndarray"),
        ("numpy", "dtype"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.multiarray", "scalar"),
        ("numpy._core.numeric", "_frombuffer"),
        ("_codecs", "encode"),
    })  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def _unpickle(path: Path, *keys: str) -> list[Any]:
    def text(value: Any) -> Any:
        return value.decode() if isinstance(value, bytes) else value

    with path.open("rb") as file:
        try:
            content = {text(key): value for key, value in _ArraysOnly(file, encoding="latin1").load().items()}
            return [list(map(text, v)) if isinstance(v := content[key], list) else v for key in keys]
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise BadInput(f"{path} is not a CIFAR file ({summarise(error)}). Unpack it again.") from error
