"""Lists that only assign images to splits, as in Food-101, DTD, MIT Indoor and Oxford Pets."""

import os
import re
from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.archives import tree
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.readers import file_names, folders, listed_images
from pipeline.data.tabular.finder import ImageFinder
from pipeline.data.tabular.image_list import MAX_MB, split_of
from pipeline.errors import BadInput
from pipeline.images.reading import is_hidden

_LIST_FOLDERS = ("", "meta", "labels", "annotations", "splits", "lists")
_MAX_LISTS = 40  # DTD has ten folds of three
_PETS_NUMBERS = re.compile(r"( \d+){3}$")  # the class, species and breed, which the file name gives too
_PROBED_LINES = 20


def read(root: Path) -> DatasetSplits | None:
    """Read the lists in `root`, or in the single folder that an archive wraps around them."""
    if folders.named_splits(root):
        return None
    lists = _find_lists(root)
    inner = folders.subfolders(root)
    if not lists and len(inner) == 1:
        root = inner[0]
        lists = _find_lists(root)
    if not lists:
        return None
    finder = ImageFinder(root)
    names = {split: _listed_names(path) for split, path in lists.items()}
    if not all(any(map(finder.find_anywhere, listed[:_PROBED_LINES])) for listed in names.values()):
        return None
    try:
        images = {split: _locate(lists[split], listed, finder) for split, listed in names.items()}
    except BadInput as error:
        if not folders.has_classes(root):
            raise
        events.warn(f"Taking the class folders in {root} as one split, and not its lists. {error}")
        return None
    class_of = _classes(list(chain.from_iterable(images.values())))
    if class_of is None:
        return None
    classes = tuple(sorted(set(class_of.values())))
    index_of = {name: index for index, name in enumerate(classes)}
    events.note(f"Taking the splits from {' and '.join(map(str, lists.values()))}.")
    parents = {image.rpartition(os.sep)[0] for image in class_of}
    listed_images.warn_of_files_besides_lists(Path(os.path.commonpath(list(parents))))

    def read_split(split: str) -> Dataset:
        targets = np.array([index_of[class_of[image]] for image in images[split]], np.int64)
        return Dataset(str(root), split, images[split], targets, classes)

    return DatasetSplits(str(root), {split: partial(read_split, split) for split in lists})


def _find_lists(root: Path) -> dict[str, Path]:
    """Return the list of each split, of the first fold if there are several. It takes train and another."""
    for folder_name in _LIST_FOLDERS:
        folder = root / folder_name
        names = [entry.name for entry in tree.entries(folder)] if tree.is_folder(folder) else []
        paths = [folder / name for name in names if name.endswith(".txt") and not is_hidden(name)]
        paths = list(filter(tree.is_file, paths))
        by_split = defaultdict(list)
        for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
            by_split[split_of(path)].append(path)
        others = by_split.pop(ALL_SPLIT, [])
        training = by_split.pop("train", None) or [path for path in others if path.stem.lower() == "trainval"]
        if training and by_split and len(paths) <= _MAX_LISTS:
            return {"train": training[0]} | {split: folds[0] for split, folds in by_split.items()}
    return {}


def _listed_names(path: Path) -> list[str]:
    lines = (line.strip() for line in tree.read_text(path, MAX_MB).splitlines())
    return [_PETS_NUMBERS.sub("", line) for line in lines if line and not line.startswith("#")]


def _locate(path: Path, names: list[str], finder: ImageFinder) -> list[str]:
    """A missing image gets a path beside the others of its class, so that it is reported as unreadable."""
    names = [name.replace("\\", "/") for name in names]
    images = {name: finder.find(name, ALL_SPLIT) for name in names}
    folder_of = {
        name.rpartition("/")[0]: image.rpartition(os.sep)[0] for name, image in images.items() if image
    }
    located = []
    for name, image in images.items():
        listed_folder, _, file_name = name.rpartition("/")
        if not image and listed_folder not in folder_of:
            raise BadInput(
                f"{path} lists '{name}', which is in no folder beside it. Add it, or remove the line."
            )
        located.append(image or f"{folder_of[listed_folder]}{os.sep}{file_name}")
    return located


def _classes(images: list[str]) -> dict[str, str] | None:
    """Return each image's class: its outermost folder that is not shared by all, or else its name's."""
    parents = {image.rpartition(os.sep)[0] for image in images}
    if len(parents) == 1:
        return file_names.classes_in(images)
    shared = os.path.commonpath(list(parents))
    if shared in parents:
        return None
    class_of_parent = {parent: Path(parent).relative_to(shared).parts[0] for parent in parents}
    if not any(map(folders.could_be_class, class_of_parent.values())):
        return None
    return {image: class_of_parent[image.rpartition(os.sep)[0]] for image in images}
