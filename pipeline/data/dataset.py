"""What every reader gives: data with splits, each a Dataset."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.data.labels import Labels, imagenet_names, is_synset
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Pixels
from pipeline.images.reading import unreadable

T = TypeVar("T")
Indices = NDArray[np.int64]

ALL_SPLIT = "all"
"""The name of the one split of a folder that has no train, val or test folder."""
_DIGEST_BYTES = 8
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
    empty_classes: tuple[str, ...] = ()
    """Folders beside those of the classes, which have no image."""
    skipped: int = 0
    """How many unreadable files were left out."""

    def __len__(self) -> int:
        return len(self.images)

    def classes_for(self, outputs: int) -> tuple[str, ...]:
        """Its classes in ImageFolder's order, with the empty folders if a model of this size had them."""
        with_empty = tuple(sorted((*self.classes, *self.empty_classes)))
        return with_empty if self.empty_classes and len(with_empty) == outputs else self.classes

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
        return list(for_each_file(content_digest, self.images))

    @property
    def fingerprint(self) -> str:
        """A hash of the images, their order and their class names."""
        names = [] if self.targets is None else [self.classes[target] for target in self.targets]
        return _digest("\n".join(self.digests + names).encode(errors="surrogateescape"))

    def describe(self) -> str:
        return self.source if self.split == ALL_SPLIT else f"{self.source} ({self.split})"


@dataclass(frozen=True, eq=False)
class DatasetSplits:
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

    def changed(self, change: Callable[[Dataset], Dataset]) -> "DatasetSplits":
        """With this done to each split, when that is first wanted."""

        def read(name: str) -> Dataset:
            return change(self.split(name))

        return replace(self, readers={name: functools.partial(read, name) for name in self.readers}, _read={})

    def first_of(self, *names: str) -> Dataset:
        """The first of these splits that exists, or else whichever there is."""
        return self.split(next(name for name in (*names, *self.readers) if name in self.readers))


def for_each_file(work: Callable[[str], T], paths: list[str]) -> Iterator[T]:
    with ThreadPoolExecutor() as pool:
        for at in range(0, len(paths), _FILES_AT_ONCE):
            yield from pool.map(work, paths[at : at + _FILES_AT_ONCE])


def ranks_within_class(targets: Indices) -> Indices:
    """For each image, how many earlier ones have its class."""
    by_class = np.argsort(targets, kind="stable")
    ranks = np.empty_like(by_class)
    ranks[by_class] = np.arange(len(targets)) - np.searchsorted(targets[by_class], targets[by_class])
    return ranks


def content_digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=_DIGEST_BYTES)).hexdigest()
    except OSError as error:
        raise unreadable(path, error) from error


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).hexdigest()
