"""Folders of image files: one for each class, perhaps under train, val and test; or with no labels."""

from functools import partial
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.data.dataset import WHOLE, Data, Dataset
from pipeline.errors import BadInput
from pipeline.images import find_images, has_images, is_image_name, is_litter

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read(root: Path) -> Data | None:
    splits = _split_folders(root) or {WHOLE: root}
    class_folders = {split: subfolders(folder) for split, folder in splits.items()}
    if not any(class_folders.values()) and not any(map(_loose_images, splits.values())):
        return None
    if any(class_folders.values()):  # a test folder with no labels, as in contests, cannot be scored
        splits = {split: folder for split, folder in splits.items() if class_folders[split]}
    classes = tuple(sorted({folder.name for folders in class_folders.values() for folder in folders}))
    return Data(
        str(root), {split: partial(read_split, root, split, splits[split], classes) for split in splits}
    )


def subfolders(folder: Path) -> list[Path]:
    """Those that hold an image at some depth. No other is a split or a class."""
    return sorted(p for p in folder.iterdir() if not is_litter(p.name) and p.is_dir() and has_images(p))


def read_split(root: Path, split: str, folder: Path, classes: tuple[str, ...]) -> Dataset:
    if not classes:
        return Dataset(str(root), split, find_images(folder))
    if loose := _loose_images(folder):
        events.warn(f"Left out {loose:,} image(s) that lie in {folder} and in no class folder.")
    found = [find_images(folder / name) if (folder / name).is_dir() else [] for name in classes]
    targets = np.repeat(np.arange(len(classes)), [len(paths) for paths in found])
    return Dataset(str(root), split, [path for paths in found for path in paths], targets, classes)


def _split_folders(root: Path) -> dict[str, Path]:
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in _SPLIT_NAMES]
    splits = {_SPLIT_NAMES[folder.name.lower()]: folder for folder in named}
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
    if len(folders) > len(set(_SPLIT_NAMES.values())):
        return False
    first, *rest = ([inner.name for inner in subfolders(folder)] for folder in folders)
    return len(first) > 1 and all(names == first for names in rest)


def _loose_images(folder: Path) -> int:
    return sum(is_image_name(path.name) and path.is_file() for path in folder.iterdir())
