"""CUB-200-2011 and NABirds: `images/`, with paths, classes and splits in text files keyed by image id."""

from functools import partial
from pathlib import Path

import numpy as np

from pipeline.archives import tree
from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.errors import BadInput
from pipeline.images.reading import warn_of_other_files_under

_IMAGES = "images.txt"
_LABELS = "image_class_labels.txt"
_SPLITS = "train_test_split.txt"
_CLASSES = "classes.txt"
_SPLIT_FLAGS = {"train": "1", "test": "0"}


def read(root: Path) -> DatasetSplits | None:
    if tree.is_folder(root / "CUB_200_2011"):  # as the archive unpacks
        root /= "CUB_200_2011"
    if not (tree.is_file(root / _LABELS) and tree.is_file(root / _IMAGES)):
        return None
    missing = [name for name in (_SPLITS, _CLASSES, "images") if not tree.exists(root / name)]
    if missing:
        raise BadInput(f"{root} looks like CUB-200, but has no {' or '.join(missing)}. Unpack it again.")
    paths, labels, flags, names = (_by_id(root / name) for name in (_IMAGES, _LABELS, _SPLITS, _CLASSES))
    for image in paths:
        if labels.get(image) not in names:
            raise BadInput(f"{root / _LABELS} gives image {image} no class that is in {_CLASSES}. Add one.")
        if flags.get(image) not in _SPLIT_FLAGS.values():
            raise BadInput(f"{root / _SPLITS} must give image {image} a 1 for training or a 0 for testing.")
    warn_of_other_files_under(root / "images")
    used_labels = {labels[image] for image in paths}
    index_of = {label: index for index, label in enumerate(filter(used_labels.__contains__, names))}
    classes = tuple(names[label] for label in index_of)

    def read_split(split: str) -> Dataset:
        images = [image for image in paths if flags[image] == _SPLIT_FLAGS[split]]
        targets = np.array([index_of[labels[image]] for image in images], np.int64)
        return Dataset(
            str(root), split, [str(root / "images" / paths[image]) for image in images], targets, classes
        )

    used_flags = set(flags.values())
    readers = {
        split: partial(read_split, split) for split, flag in _SPLIT_FLAGS.items() if flag in used_flags
    }
    return DatasetSplits(str(root), readers) if readers else None


def _by_id(path: Path) -> dict[str, str]:
    rows = (line.split(maxsplit=1) for line in tree.read_text(path, most_mb=100).splitlines())
    return {row[0]: row[1].strip() for row in rows if len(row) == 2}
