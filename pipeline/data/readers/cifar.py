"""CIFAR-10 and CIFAR-100: the official archives, packed or unpacked."""

import gzip
import io
import pickle
import tarfile
import zlib
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.errors import BadInput, summarize

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_LARGEST_MEMBER = 500 * 10**6
_UNPACKED_NAMES = ("", "cifar-10-batches-py", "cifar-100-python")


class _Variant(NamedTuple):
    meta: str
    names_key: str
    labels_key: str
    splits: dict[str, str]
    """The pattern of each split's files."""


_VARIANTS = (
    _Variant("batches.meta", "label_names", "labels", {"train": "data_batch_[1-5]", "test": "test_batch"}),
    _Variant("meta", "fine_label_names", "fine_labels", {"train": "train", "test": "test"}),
)
_PATTERNS = [pattern for variant in _VARIANTS for pattern in (variant.meta, *variant.splits.values())]

_Files = Mapping[str, Callable[[], bytes]]
"""How to read each file, by name."""


def read(root: Path) -> DatasetSplits | None:
    for folder in (root / name for name in _UNPACKED_NAMES):
        found = [path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()]
        if data := _recognise(folder, {path.name: path.read_bytes for path in found}):
            return data
    packed = [path for path in root.glob("cifar-*") if path.name.endswith(ARCHIVE_SUFFIXES)]
    return read_archive(packed[0]) if len(packed) == 1 else None


def read_archive(path: Path) -> DatasetSplits:
    """Straight into memory: nothing is written."""
    found = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                wanted = member.isfile() and any(fnmatch(name, pattern) for pattern in _PATTERNS)
                if wanted and member.size > _LARGEST_MEMBER:
                    raise BadInput(
                        f"{member.name} in {path} is far larger than any CIFAR file. Download it again."
                    )
                if wanted and (file := archive.extractfile(member)):
                    found[name] = partial(bytes, file.read())
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is damaged or cut short. Download it again.") from error
    if data := _recognise(path, found):
        return data
    raise BadInput(f"{path} is not the Python version of CIFAR. Unpack it, and name the folder.")


def _recognise(place: Path, found: _Files) -> DatasetSplits | None:
    for variant in _VARIANTS:
        batches = {split: sorted(n for n in found if fnmatch(n, p)) for split, p in variant.splits.items()}
        if not any(batches.values()):
            continue
        if variant.meta not in found:
            raise BadInput(f"{place} has CIFAR batches but no '{variant.meta}'. Use the whole archive.")
        (classes,) = _unpickle(place / variant.meta, found[variant.meta](), variant.names_key)
        readers = {
            split: partial(_read_split, place, split, {n: found[n] for n in names}, variant, tuple(classes))
            for split, names in batches.items()
            if names
        }
        return DatasetSplits(str(place), readers, judged_on_test=True)
    return None


def _read_split(
    place: Path, split: str, batches: _Files, variant: _Variant, classes: tuple[str, ...]
) -> Dataset:
    pictures, targets = [], []
    for name, content in batches.items():
        rows, labels = map(np.asarray, _unpickle(place / name, content(), "data", variant.labels_key))
        fits = rows.dtype == np.uint8 and rows.shape == (labels.size, 3 * 32 * 32)
        if not fits or not np.isin(labels, range(len(classes))).all():
            raise BadInput(f"{place / name} does not hold 32 x 32 images with a label each. Get it again.")
        pictures.append(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        targets.append(labels.astype(np.int64).ravel())
    images = np.ascontiguousarray(np.concatenate(pictures))
    return Dataset(str(place), split, images, np.concatenate(targets), classes)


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


def _unpickle(path: Path, raw: bytes, *keys: str) -> list[Any]:
    def text(value: Any) -> Any:
        return value.decode() if isinstance(value, bytes) else value

    try:
        loaded = _ArraysOnly(io.BytesIO(raw), encoding="latin1").load()
        content = {text(key): value for key, value in loaded.items()}
        return [list(map(text, v)) if isinstance(v := content[key], list) else v for key in keys]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadInput(f"{path} is not a CIFAR file ({summarize(error)}). Get it again.") from error
