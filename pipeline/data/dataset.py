"""What every reader gives: data with splits, each a Dataset."""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import BadInput
from pipeline.labels import Labels, imagenet_names, is_synset
from pipeline.preprocess import Pixels

Indices = NDArray[np.int64]

WHOLE = "all"
"""The name of the one split of a folder that has no train, val or test folder."""
_FILES_AT_ONCE = 256  # each that waits for a thread takes 2 kB


@dataclass(frozen=True, eq=False)
class Dataset:
    source: str
    split: str
    images: list[str] | Pixels
    """File paths, or RGB pictures in NHWC order."""
    targets: Indices | None = None
    """Each image's position in `classes`, if it has labels."""
    classes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: Indices) -> "Dataset":
        images = [self.images[i] for i in indices] if isinstance(self.images, list) else self.images[indices]
        taken = replace(self, images=images, targets=None if self.targets is None else self.targets[indices])
        if "digests" in vars(self):  # spare the files a second reading
            vars(taken)["digests"] = [self.digests[index] for index in indices]
        return taken

    def stratified_order(self, seed: int = 0) -> Indices:
        """A seeded shuffle of which every leading part holds the classes in proportion."""
        random = np.random.default_rng(seed)
        shuffled = random.permutation(len(self))
        if self.targets is None:
            return shuffled
        targets = self.targets[shuffled]
        counts = np.bincount(targets)
        place = (ranks_within_class(targets) + random.random(len(counts))[targets]) / counts[targets]
        return shuffled[np.argsort(place, kind="stable")]

    def sample(self, count: int | None, seed: int = 0) -> "Dataset":
        if count is None or count >= len(self):
            return self
        return self.take(np.sort(self.stratified_order(seed)[:count]))

    def without(self, digests: Collection[str]) -> "Dataset":
        if not digests:
            return self
        return self.take(np.flatnonzero([digest not in digests for digest in self.digests]))

    @functools.cached_property
    def digests(self) -> list[str]:
        """A hash of each image's content, by which it is known after a move or a copy."""
        if not isinstance(self.images, list):
            return [_digest(picture.tobytes()) for picture in self.images]
        parts = (self.images[at : at + _FILES_AT_ONCE] for at in range(0, len(self), _FILES_AT_ONCE))
        with ThreadPoolExecutor() as pool:
            return [digest for part in parts for digest in pool.map(content_digest, part)]

    @property
    def fingerprint(self) -> str:
        """A hash of the images, their order and their class names."""
        names = [] if self.targets is None else [self.classes[target] for target in self.targets]
        return _digest("\n".join(self.digests + names).encode(errors="surrogateescape"))

    def describe(self) -> str:
        return self.source if self.split == WHOLE else f"{self.source} ({self.split})"


@dataclass(frozen=True, eq=False)
class Data:
    source: str
    """A name or an absolute path that opens this data again."""
    readers: Mapping[str, Callable[[], Dataset]]
    """For each split, how to list it. Listing waits until a split is wanted, since it can be long."""
    mirror: bool = True
    """Whether a mirrored image still shows the same class."""
    synset_names: Callable[[], Mapping[str, str]] = dict
    """Reads the set's own names for classes that go by WordNet id."""
    judged_on_test: bool = False
    """Whether published figures train on all of `train`, so that none of it may be held out."""
    _read: dict[str, Dataset] = field(default_factory=dict, repr=False)

    def split(self, name: str) -> Dataset:
        if name not in self.readers:
            raise BadInput(f"{self.source} has no split '{name}'. It has: {', '.join(self.readers)}.")
        if name not in self._read:
            self._read[name] = self.readers[name]()
        if not len(self._read[name]):
            raise BadInput(f"There are no images in {self._read[name].describe()}. Add some, or remove it.")
        return self._read[name]

    def labels(self, classes: tuple[str, ...]) -> Labels:
        """These classes as a model's labels. WordNet ids get their names, where all are known."""
        if not all(map(is_synset, classes)):
            return Labels(classes)
        names = self.synset_names() or imagenet_names()
        if not all(synset in names for synset in classes):
            return Labels(classes)
        return Labels(tuple(names[synset] for synset in classes), classes)

    def first_of(self, *names: str) -> Dataset:
        """The first of these splits that exists, or else whichever there is."""
        return self.split(next(name for name in (*names, *self.readers) if name in self.readers))


def ranks_within_class(targets: Indices) -> Indices:
    """For each image, how many earlier ones have its class."""
    by_class = np.argsort(targets, kind="stable")
    ranks = np.empty_like(by_class)
    ranks[by_class] = np.arange(len(targets)) - np.searchsorted(targets[by_class], targets[by_class])
    return ranks


def content_digest(path: str) -> str:
    return _digest(Path(path).read_bytes())


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
