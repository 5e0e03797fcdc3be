"""CIFAR-10 and CIFAR-100: the official archives, packed or unpacked."""

import gzip
import io
import pickle
import tarfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.errors import BadInput, summarize

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_MAX_MEMBER_BYTES = 500 * 10**6
_FIRST_MEMBERS = 32
_UNPACKED_NAMES = ("", "cifar-10-batches-py", "cifar-100-python")


class _Variant(NamedTuple):
    meta: str
    names_key: str
    labels_key: str
    splits: dict[str, str]
    """The file name pattern of each split."""


_VARIANTS = (
    _Variant("batches.meta", "label_names", "labels", {"train": "data_batch_[1-5]", "test": "test_batch"}),
    _Variant("meta", "fine_label_names", "fine_labels", {"train": "train", "test": "test"}),
)
_PATTERNS = [pattern for variant in _VARIANTS for pattern in (variant.meta, *variant.splits.values())]

_Files = Mapping[str, Callable[[], bytes]]
"""The function that reads each file, by file name."""


def read(root: Path) -> DatasetSplits | None:
    for name in _UNPACKED_NAMES:
        folder = root / name
        paths = [path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()]
        data = _recognize(folder, {path.name: path.read_bytes for path in paths})
        if data:
            return data
    archives = [path for path in root.glob("cifar-*") if is_archive(path)]
    return read_archive(archives[0]) if len(archives) == 1 else None


def is_archive(path: Path) -> bool:
    """Whether this is a tar file that starts with CIFAR's files. Its official name is enough."""
    if not path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return False
    if path.name.startswith("cifar-") and "-python." in path.name:
        return True
    with suppress(tarfile.TarError, EOFError, zlib.error, OSError), tarfile.open(path) as archive:
        return any(map(_is_cifar_file, islice(archive, _FIRST_MEMBERS)))
    return False


def _is_cifar_file(member: tarfile.TarInfo) -> bool:
    name = PurePosixPath(member.name).name
    return member.isfile() and any(fnmatch(name, pattern) for pattern in _PATTERNS)


def read_archive(path: Path) -> DatasetSplits:
    """Read an archive straight into memory, without unpacking it to disk."""
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if not _is_cifar_file(member):
                    continue
                if member.size > _MAX_MEMBER_BYTES:
                    raise BadInput(
                        f"{member.name} in {path} is far larger than any CIFAR file. Download it again."
                    )
                file = archive.extractfile(member)
                if file:
                    contents[name] = partial(bytes, file.read())
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is damaged or cut short. Download it again.") from error
    data = _recognize(path, contents)
    if data is None:
        raise BadInput(f"{path} is not the Python version of CIFAR. Unpack it, and name the folder.")
    return data


def _recognize(source: Path, contents: _Files) -> DatasetSplits | None:
    for variant in _VARIANTS:
        batches = {
            split: {name: contents[name] for name in sorted(contents) if fnmatch(name, pattern)}
            for split, pattern in variant.splits.items()
        }
        if not any(batches.values()):
            continue
        if variant.meta not in contents:
            raise BadInput(f"{source} has CIFAR batches but no '{variant.meta}'. Use the whole archive.")
        (classes,) = _unpickle(source / variant.meta, contents[variant.meta](), variant.names_key)
        readers = {
            split: partial(_read_split, source, split, split_batches, variant, tuple(classes))
            for split, split_batches in batches.items()
            if split_batches
        }
        return DatasetSplits(str(source), readers, validates_on_test=True)
    return None


def _read_split(
    source: Path, split: str, batches: _Files, variant: _Variant, classes: tuple[str, ...]
) -> Dataset:
    pixels = []
    targets = []
    for name, read_bytes in batches.items():
        path = source / name
        rows, labels = map(np.asarray, _unpickle(path, read_bytes(), "data", variant.labels_key))
        has_cifar_shape = rows.dtype == np.uint8 and rows.shape == (labels.size, 3 * 32 * 32)
        if not has_cifar_shape or not np.isin(labels, range(len(classes))).all():
            raise BadInput(f"{path} does not hold 32 x 32 images with a label each. Download it again.")
        pixels.append(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        targets.append(labels.astype(np.int64).ravel())
    images = np.ascontiguousarray(np.concatenate(pixels))
    return Dataset(str(source), split, images, np.concatenate(targets), classes)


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
    """Return the values of these keys in a pickled dict, with Python 2's byte strings decoded."""

    def text(value: Any) -> Any:
        return value.decode() if isinstance(value, bytes) else value

    try:
        loaded = _ArraysOnly(io.BytesIO(raw), encoding="latin1").load()
        content = {text(key): value for key, value in loaded.items()}
        values = [content[key] for key in keys]
        return [list(map(text, value)) if isinstance(value, list) else value for value in values]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadInput(f"{path} is not a CIFAR file ({summarize(error)}). Download it again.") from error
