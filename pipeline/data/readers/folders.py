"""Folders of image files: one for each class, perhaps under train, val and test; or with no labels."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.labels import fold
from pipeline.errors import BadInput
from pipeline.images.reading import find_images, has_images, is_hidden, is_image_name

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HEAPS = ("image", "img", "train_", "val_", "test_")  # how folders begin that hold images of every class
_SHARD = re.compile(r"(images?|imgs?|part|shard|chunk|batch|fold)[ _-]?\d+", re.IGNORECASE)


def read(root: Path) -> DatasetSplits | None:
    splits = _split_folders(root) or {ALL_SPLIT: root}
    class_folders = {split: subfolders(folder) for split, folder in splits.items()}
    if not any(class_folders.values()) and not any(map(_loose_images, splits.values())):
        return None
    if any(class_folders.values()):  # a test folder with no labels, as in contests, cannot be scored
        splits = {split: folder for split, folder in splits.items() if class_folders[split]}
    classes: dict[str, str] = {}
    names = {split: _class_names(found, classes) for split, found in class_folders.items()}
    ordered = tuple(sorted({name for each in names.values() for name in each}))
    return DatasetSplits(
        str(root),
        {split: partial(read_split, root, split, splits[split], ordered, names[split]) for split in splits},
    )


def unwrapped(root: Path) -> Path:
    """Past the folder that an archive wraps around its splits."""
    inner = subfolders(root)
    is_wrapper = len(inner) == 1 and inner[0].name.lower() not in SPLIT_NAMES and not _loose_images(root)
    return inner[0] if is_wrapper and named_splits(inner[0]) else root


def subfolders(folder: Path) -> list[Path]:
    """Those that hold an image at some depth. No other is a split or a class."""
    return [each for each in _folders_in(folder) if has_images(each)]


def named_splits(root: Path) -> dict[str, Path]:
    return {
        SPLIT_NAMES[each.name.lower()]: each for each in _folders_in(root) if each.name.lower() in SPLIT_NAMES
    }


def has_classes(folder: Path) -> bool:
    names = (each.name.lower() for each in subfolders(folder))
    return (
        sum(not (name in SPLIT_NAMES or name.startswith(_HEAPS) or _SHARD.fullmatch(name)) for name in names)
        > 1
    )


def read_split(
    root: Path, split: str, folder: Path, classes: tuple[str, ...], places: Mapping[str, Path]
) -> Dataset:
    """`places` has the folder of each class that this split has."""
    if not classes:
        return Dataset(str(root), split, find_images(folder))
    if loose := _loose_images(folder):
        events.warn(f"Left out {loose:,} image(s) that lie in {folder} and in no class folder.")
    if len(classes) > 1 and all(map(_SHARD.fullmatch, classes)):
        events.warn(
            f"Taking the folders in {folder}, such as {classes[0]}, as the classes. If they are only parts "
            "of one set, name a list of its files and labels as --data."
        )
    found = [find_images(places[name]) if name in places else [] for name in classes]
    targets = np.repeat(np.arange(len(classes)), [len(paths) for paths in found])
    known = set(map(fold, classes))
    empty = tuple(each.name for each in _folders_in(folder) if fold(each.name) not in known)
    return Dataset(str(root), split, [path for paths in found for path in paths], targets, classes, empty)


def _class_names(found: list[Path], spellings: dict[str, str]) -> dict[str, Path]:
    """Each folder under the spelling that an earlier split had, unless spelling is all that parts two."""
    folded = Counter(fold(each.name) for each in found)
    return {
        each.name if folded[fold(each.name)] > 1 else spellings.setdefault(fold(each.name), each.name): each
        for each in found
    }


def _folders_in(folder: Path) -> list[Path]:
    real = folder.resolve()
    found = (Path(each.path) for each in os.scandir(folder) if not is_hidden(each.name) and _is_folder(each))
    return sorted(each for each in found if not real.is_relative_to(each.resolve()))  # a link back up is none


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _split_folders(root: Path) -> dict[str, Path]:
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    splits = {SPLIT_NAMES[folder.name.lower()]: folder for folder in named}
    # Beside "bus" and "car", a "train" folder that holds images directly is a class.
    if len(splits) == 1 and len(folders) > 1 and not subfolders(named[0]):
        return {}
    if len(splits) < len(named):
        names = ", ".join(folder.name for folder in named)
        raise BadInput(f"{root} has two folders for one split ({names}). Merge or rename them.")
    others = ", ".join(folder.name for folder in folders if folder not in named)
    if splits and others:
        events.warn(f"Left out of {root}: {others}. The splits must be called train, val and test.")
    elif others and _look_like_splits(folders):
        events.warn(
            f"Taking {others} as the classes of {root}, though each holds the same folders. "
            "If they are splits, call them train, val and test."
        )
    return splits


def _look_like_splits(folders: list[Path]) -> bool:
    if len(folders) > len(set(SPLIT_NAMES.values())):
        return False
    first, *rest = ([inner.name for inner in subfolders(folder)] for folder in folders)
    return len(first) > 1 and all(names == first for names in rest)


def _loose_images(folder: Path) -> int:
    return sum(is_image_name(each.name) and not _is_folder(each) for each in os.scandir(folder))
