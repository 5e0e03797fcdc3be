"""Tiny ImageNet: class folders for training, and one folder with a list of labels for validation."""

from functools import partial
from pathlib import Path

import numpy as np

from pipeline.data import folders
from pipeline.data.dataset import Data, Dataset
from pipeline.errors import BadInput


def read(root: Path) -> Data | None:
    listing = root / "val" / "val_annotations.txt"
    if not (listing.is_file() and (root / "val" / "images").is_dir() and (root / "train").is_dir()):
        return None
    classes = tuple(folder.name for folder in folders.subfolders(root / "train"))
    train = partial(folders.read_split, root, "train", root / "train", classes)
    return Data(str(root), {"train": train, "val": partial(_read_listed, root, listing, classes)})


def _read_listed(root: Path, listing: Path, classes: tuple[str, ...]) -> Dataset:
    index_of = {name: index for index, name in enumerate(classes)}
    paths, targets = [], []
    for number, line in enumerate(listing.read_text("utf-8-sig", errors="replace").splitlines(), start=1):
        if not (fields := line.split()):
            continue
        if len(fields) < 2 or fields[1] not in index_of:
            raise BadInput(f"Line {number} of {listing} must give a file, then a class that train/ has.")
        paths.append(str(listing.parent / "images" / fields[0]))
        targets.append(index_of[fields[1]])
    return Dataset(str(root), "val", paths, np.array(targets, np.int64), classes)
