"""Classes that are only in the file names, as in cat.0.jpg and Abyssinian_12.jpg."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline import events
from pipeline.data.dataset import DatasetSplits
from pipeline.data.labels import fold
from pipeline.data.readers import folders

_CLASS_AND_NUMBER = re.compile(r"([^\W\d_]{2,}(?:[ _'-]+[^\W\d_]+)*)[ ._-]*\(?\d+\)?(?:\.[A-Za-z]\w*)?")
_CAMERA_PREFIX = re.compile(r"[A-Z]{1,5}(_[A-Z])?")
_NO_CLASS = re.compile(
    r"(dsc[a-z]?|dcim|pxl|dji|gopr|mvimg|pano|vid|img|image|photo|foto|pic|picture|frame|scan|file|sample|shot|"
    r"screenshot|snapshot|capture|untitled|unnamed|download|copy|page|slide|tile|crop|mask|cam|camera|output|"
    r"input|left|right|id|patient|subject|case|batch|unknown|unlabell?ed)s?"
)
_MAX_SHOWN = 5
_PROBED_NAMES = 1000


def labelled(data: DatasetSplits, suits_model: Callable[[tuple[str, ...]], bool] = bool) -> DatasetSplits:
    """Return a folder's images with the classes in their names, if it has no others and they are clear."""
    if not isinstance(data, folders.Unlabelled):
        return data
    first = data.first_of("train", "val")
    class_of = classes_in(first.paths or [])
    if class_of is None:
        return data
    classes = tuple(sorted(set(class_of.values())))
    shown = ", ".join(classes[:_MAX_SHOWN]) + (", ..." if len(classes) > _MAX_SHOWN else "")
    if not suits_model(classes):
        events.note(
            f"The file names in {data.source} start with {shown}, which are not all labels of the model."
        )
        return data
    events.note(
        f"{data.source} has no class folders, so its {len(classes):,} classes are taken from the file names: "
        f"{shown}. If that is wrong, put the images in a folder for each class."
    )
    index_of = {fold(name): index for index, name in enumerate(classes)}
    readers = {}
    for split in data.readers:
        images = data.split(split)
        targets = [index_of.get(fold(_class_in(path) or "")) for path in images.paths or ()]
        if None in targets:
            events.note(f"Left out {images.describe()}, whose file names do not all give these classes.")
        else:
            readers[split] = partial(replace, images, targets=np.array(targets, np.int64), classes=classes)
    return DatasetSplits(data.source, readers)


def classes_in(paths: list[str]) -> dict[str, str] | None:
    """Return each file's class, if every name is a word and a number, and several words each recur."""
    probed = paths[:: len(paths) // _PROBED_NAMES + 1]
    if not any(map(_class_in, probed)):
        return None
    words = {path: _class_in(path) for path in paths}
    spellings: dict[str, str] = {}
    class_of = {path: spellings.setdefault(fold(word), word) for path, word in words.items() if word}
    counts = Counter(class_of.values())
    if sum(count > 1 for count in counts.values()) < 2:
        return None
    strays = [path for path in paths if path not in class_of or counts[class_of[path]] == 1]
    if strays and 2 * len(strays) < len(paths):
        events.note(
            f"Most file names beside {strays[0]} seem to give a class, but {len(strays):,} such as that "
            "one do not, so none is used. Name every file as CLASS_NUMBER, with two or more in a class."
        )
    return None if strays else class_of


def _class_in(path: str) -> str | None:
    match = _CLASS_AND_NUMBER.fullmatch(path.rpartition(os.sep)[2])
    if not match or _CAMERA_PREFIX.fullmatch(match[1]):
        return None
    is_generic = _NO_CLASS.fullmatch(fold(match[1])) or folders.is_no_class(match[1])
    return None if is_generic else match[1]
