"""Folders of image files: one for each class, perhaps under train, val and test; or with no labels."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.archives import tree
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.labels import fold
from pipeline.errors import BadInput
from pipeline.images.reading import (
    find_images,
    has_images,
    is_hidden,
    is_image_name,
    warn_of_other_files,
    warn_of_other_files_under,
)

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_LIKE = re.compile(
    rf"((seg|images?|imgs?)[ _-]?)?(?P<split>{'|'.join(SPLIT_NAMES)})"
    r"[ _-]?(images?|imgs?|set|data|dataset|jpe?g|png)?[ _-]?\d*"
)
_PART_OF_A_DATA_SET = re.compile(
    r"(.*[ _-])?(test(ing)?|val|valid|validation|dev|eval|evaluation|holdout|unlabell?ed|pred|predict)\d*"
)
_MIXED_FOLDER_PREFIXES = ("image", "img", "train_", "val_", "test_")  # these hold images of every class
_SHARD = re.compile(r"(images?|imgs?|part|shard|chunk|batch|fold)[ _-]?\d+", re.IGNORECASE)


class Unlabelled(DatasetSplits):
    """Folders whose names give no classes: flat ones, or a single one such as `images`."""


def read(root: Path) -> DatasetSplits | None:
    splits = _split_folders(root) or {ALL_SPLIT: root}
    class_folders = {split: subfolders(folder) for split, folder in splits.items()}
    if any(class_folders.values()):  # drop a test folder with no labels, as contests have
        splits = {split: folder for split, folder in splits.items() if class_folders[split]}
    elif not any(map(_has_loose_images, splits.values())):
        return None
    spellings: dict[str, str] = {}
    by_class = {split: _by_class_name(folders, spellings) for split, folders in class_folders.items()}
    classes = tuple(sorted({name for names in by_class.values() for name in names}))
    readers = {
        split: partial(read_split, root, split, folder, classes, by_class[split])
        for split, folder in splits.items()
    }
    splits_type = DatasetSplits if len(classes) > 1 or any(map(could_be_class, classes)) else Unlabelled
    return splits_type(str(root), readers)


def unwrapped(root: Path) -> Path:
    """Step into the single folder that an archive wraps around its splits, if there is one."""
    inner = only_subfolder(root)
    return inner if inner and named_splits(inner) else root


def only_subfolder(root: Path) -> Path | None:
    """Return the folder that has all the images, if there is one and it is no split."""
    inner = subfolders(root)
    is_wrapper = len(inner) == 1 and not split_like(inner[0].name) and not _has_loose_images(root)
    return inner[0] if is_wrapper else None


def subfolders(folder: Path) -> list[Path]:
    """Return the subfolders that hold an image at some depth. Only those can be splits or classes."""
    return [subfolder for subfolder in _all_subfolders(folder) if _holds_images(subfolder)]


def named_splits(root: Path) -> dict[str, Path]:
    """Return the folder of each split, by its exact name or, as with training_set and test1, a like one."""
    candidates = _all_subfolders(root)
    if not any(split_like(folder.name) for folder in candidates):
        return {}
    exact = {SPLIT_NAMES[folder.name.lower()]: folder for folder in candidates if _is_split(folder)}
    splits = exact
    if "train" not in exact or not subfolders(_innermost(exact["train"])):
        folders = subfolders(root)
        alike = {split: folder for folder in folders if (split := split_like(folder.name))}
        if len(alike) == len(folders):
            splits = exact | alike
    return {split: _innermost(folder) for split, folder in splits.items()}


def split_like(name: str) -> str | None:
    """Return the split that a folder's name suggests, as train, val_images and test1 do."""
    match = _SPLIT_LIKE.fullmatch(name.lower())
    return SPLIT_NAMES[match["split"]] if match else None


def _innermost(split_folder: Path) -> Path:
    """Step into train/train, which an archive unpacked into a folder of its own name leaves."""
    inner = split_folder / split_folder.name
    is_doubled = tree.is_folder(inner) and subfolders(split_folder) == [inner]
    return inner if is_doubled and not _has_loose_images(split_folder) else split_folder


def has_classes(folder: Path) -> bool:
    """Whether at least two of its subfolders have names that could be classes."""
    return sum(could_be_class(subfolder.name) for subfolder in subfolders(folder)) > 1


def read_split(
    root: Path, split: str, folder: Path, classes: tuple[str, ...], class_folders: Mapping[str, Path]
) -> Dataset:
    """List one split. `class_folders` may lack some of the `classes`."""
    other_suffixes: Counter[str] = Counter()
    if not classes:
        paths = find_images(folder, other_suffixes)
        warn_of_other_files(folder, other_suffixes)
        return Dataset(str(root), split, paths)
    loose_count = _count_loose_images(folder)
    if loose_count:
        events.warn(f"Left out {loose_count:,} image(s) that lie in {folder} and in no class folder.")
    if len(classes) > 1 and all(map(_SHARD.fullmatch, classes)):
        events.warn(
            f"Taking the folders in {folder}, such as {classes[0]}, as the classes. If they are only shards "
            "of one data set, name a list of its files and labels as --data."
        )
    paths_by_class = [
        find_images(class_folders[name], other_suffixes) if name in class_folders else [] for name in classes
    ]
    paths = [path for class_paths in paths_by_class for path in class_paths]
    targets = np.repeat(np.arange(len(classes)), list(map(len, paths_by_class)))
    for without_images in set(_all_subfolders(folder)) - set(class_folders.values()):
        find_images(without_images, other_suffixes)
    warn_of_other_files(folder, other_suffixes)
    known = set(map(fold, classes))
    empty_classes = tuple(path.name for path in _all_subfolders(folder) if fold(path.name) not in known)
    return Dataset(str(root), split, paths, targets, classes, empty_classes)


def _is_split(folder: Path) -> bool:
    return folder.name.lower() in SPLIT_NAMES


def could_be_class(name: str) -> bool:
    name = name.lower()
    return not (split_like(name) or name.startswith(_MIXED_FOLDER_PREFIXES) or _SHARD.fullmatch(name))


def _by_class_name(folders: list[Path], spellings: dict[str, str]) -> dict[str, Path]:
    """Key one split's folders by class name, spelt as in the first split that had it.

    `spellings` is shared between the splits, and is added to.
    """
    counts = Counter(fold(folder.name) for folder in folders)
    by_name = {}
    for folder in folders:
        folded = fold(folder.name)
        # Two folders of one split that differ only in spelling stay two classes.
        name = folder.name if counts[folded] > 1 else spellings.setdefault(folded, folder.name)
        by_name[name] = folder
    return by_name


def _all_subfolders(folder: Path) -> list[Path]:
    """Return the visible subfolders, without links that lead back up."""
    real = folder.resolve()
    paths = [
        folder / entry.name for entry in tree.entries(folder) if entry.is_folder and not is_hidden(entry.name)
    ]
    return sorted(path for path in paths if not real.is_relative_to(path.resolve()))


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split. Empty if the subfolders of `root` are classes."""
    folders = subfolders(root)
    exact = [folder for folder in folders if _is_split(folder)]
    if len({SPLIT_NAMES[folder.name.lower()] for folder in exact}) < len(exact):
        names = ", ".join(folder.name for folder in exact)
        raise BadInput(f"{root} has two folders for one split ({names}). Merge or rename them.")
    splits = {}
    without_images = []
    for split, folder in named_splits(root).items():
        if _holds_images(folder):
            splits[split] = folder
        else:
            without_images.append(folder)
    # Beside "bus" and "car", a "train" folder that holds images directly is a class.
    if len(splits) == 1 and len(folders) > 1 and not subfolders(*splits.values()):
        splits = {}
    if splits:
        for folder in without_images:
            warn_of_other_files_under(folder)
    named = [root / folder.relative_to(root).parts[0] for folder in splits.values()]
    renamed = [f"{folder.name} as {split}" for split, folder in splits.items() if not _is_split(folder)]
    if renamed:
        events.note(f"Taking the folders of {root} as splits: {', '.join(renamed)}.")
    others = ", ".join(folder.name for folder in folders if folder not in named)
    if splits and others:
        events.warn(f"Left out of {root}: {others}. The splits must be called train, val and test.")
    elif others and _look_like_splits(folders):
        events.warn(
            f"Taking {others} as the classes of {root}, though each holds the same folders. "
            "If they are splits, call them train, val and test."
        )
    elif not splits and (split_names := [folder.name for folder in folders if is_no_class(folder.name)]):
        events.warn(
            f"Taking the folders in {root} as the classes, {' and '.join(split_names)} included. If they are "
            "splits, call them train, val and test, and give each its class folders or a table of labels."
        )
    return splits


def is_no_class(name: str) -> bool:
    """Whether a name belongs to a part of a data set. A train may be a vehicle."""
    return name.lower() != "train" and bool(split_like(name) or _PART_OF_A_DATA_SET.fullmatch(name.lower()))


def _look_like_splits(folders: list[Path]) -> bool:
    """Whether there are at most three folders, which all have the same subfolders."""
    if len(folders) > len(set(SPLIT_NAMES.values())):
        return False
    first, *rest = ([inner.name for inner in subfolders(folder)] for folder in folders)
    return len(first) > 1 and all(names == first for names in rest)


def _count_loose_images(folder: Path) -> int:
    return sum(map(_is_image, tree.entries(folder)))


def _holds_images(folder: Path) -> bool:
    return _has_loose_images(folder) or has_images(folder)


def _has_loose_images(folder: Path) -> bool:
    """Stops at the first image, whereas a walk lists and sorts the whole folder."""
    return any(map(_is_image, tree.entries(folder)))


def _is_image(entry: tree.Entry) -> bool:
    return is_image_name(entry.name) and not entry.is_folder
