"""Tiny ImageNet: class folders for training, and one folder with a list of labels for validation."""

from functools import partial
from pathlib import Path

import numpy as np

from pipeline.archives import tree
from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.data.readers import folders
from pipeline.errors import BadInput


def read(root: Path) -> DatasetSplits | None:
    if tree.is_folder(root / "tiny-imagenet-200"):  # as the archive unpacks
        root /= "tiny-imagenet-200"
    annotations = root / "val" / "val_annotations.txt"
    if not (
        tree.is_file(annotations) and tree.is_folder(root / "val/images") and tree.is_folder(root / "train")
    ):
        return None
    class_folders = {folder.name: folder for folder in folders.subfolders(root / "train")}
    classes = tuple(class_folders)
    readers = {
        "train": partial(folders.read_split, root, "train", root / "train", classes, class_folders),
        "val": partial(_read_validation, root, annotations, classes),
    }
    return DatasetSplits(str(root), readers, synset_names=partial(_read_words, root / "words.txt"))


def _read_words(path: Path) -> dict[str, str]:
    lines = _lines(path) if tree.is_file(path) else []
    rows = (line.split(maxsplit=1) for line in lines)
    return {row[0]: row[1].strip() for row in rows if len(row) == 2}


def _lines(path: Path) -> list[str]:
    return tree.read_text(path, most_mb=100).splitlines()


def _read_validation(root: Path, annotations: Path, classes: tuple[str, ...]) -> Dataset:
    index_of = {name: index for index, name in enumerate(classes)}
    paths = []
    targets = []
    for number, line in enumerate(_lines(annotations), start=1):
        fields = line.split()
        if not fields:
            continue
        if len(fields) < 2 or fields[1] not in index_of:
            raise BadInput(
                f"Line {number} of {annotations} must have a file name, and then a class that is in train/."
            )
        paths.append(str(annotations.parent / "images" / fields[0]))
        targets.append(index_of[fields[1]])
    return Dataset(str(root), "val", paths, np.array(targets, np.int64), classes)
