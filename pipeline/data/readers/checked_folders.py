"""Class folders with lists beside them, which must agree with the folders and may add groups."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.data.column_choice import ColumnChoice
from pipeline.data.dataset import ALL_SPLIT, Dataset
from pipeline.data.labels import fold, is_number
from pipeline.data.readers import folders, listed_images
from pipeline.data.tabular.finder import ImageFinder
from pipeline.data.tabular.image_list import Entry, ImageList, parse, read_sample
from pipeline.data.tabular.list_rows import is_json
from pipeline.data.tabular.list_sample import NotAList
from pipeline.errors import BadInput

_MAX_CLASSES_PER_IMAGE = 0.9  # more than this are captions, or the table describes classes


def read_split(
    reader: Callable[[], Dataset], folder: Path, finders: dict[Path, ImageFinder], choice: ColumnChoice
) -> Dataset:
    """Read class folders, and refuse them if one of the lists in `finders` divides the images differently.

    The folders may be shards, such as 00/ and 01/, and only such a list shows it.
    """
    dataset = reader()
    if not dataset.classes:
        return dataset
    for path, finder in finders.items():
        try:
            sample = read_sample(path, finder, choice)
            if sample is None:
                continue
            image_list = parse(path, finder, choice, dataset.split, needs_labels=False)
        except NotAList:
            continue
        except BadInput as error:
            events.warn(f"Taking the folders in {folder} as the classes, and not {path.name}. {error}")
            continue
        conflict = _find_conflict(image_list, folder, dataset.split)
        may_serve_another_task = is_json(path) or (dataset.split != ALL_SPLIT and path.parent == folder)
        if conflict and may_serve_another_task and not sample.has_label_heading:
            events.warn(
                f"Taking the folders in {folder} as the classes, and not {path.name}, by which {conflict}. "
                "To use the table, name its column with --label-column."
            )
        elif conflict:
            raise BadInput(
                f"{path} and the folders in {folder} give different classes: {conflict}. To use the list, "
                "name it as --data. To use the folders, move the list elsewhere. If it lists subjects, name "
                "their column with --group-column."
            )
        if dataset.groups is None and listed_images.takes_groups(image_list):
            dataset = _with_groups(dataset, image_list)
    if choice.names_groups and dataset.groups is None:
        raise BadInput(
            f"No table gives the images in {folder} a group under '{choice.group_column}'. Add one beside "
            "the class folders, or leave out --group-column."
        )
    return dataset


def _with_groups(dataset: Dataset, image_list: ImageList) -> Dataset:
    located = _located(_entries_of(image_list, dataset.split), dataset.split, image_list.finder)
    group_of = {image: entry.group for image, entry in located}
    groups = [group_of.get(image, "") for image in dataset.paths or ()]
    ungrouped = groups.count("")
    if ungrouped:
        events.note(f"{image_list.path} gives no group to {ungrouped:,} image(s) of {dataset.describe()}.")
    return replace(dataset, groups=np.array(groups))


def _entries_of(image_list: ImageList, split: str) -> list[Entry]:
    return image_list.all_entries() if split == ALL_SPLIT else image_list.entries.get(split, [])


def _located(entries: list[Entry], split: str, finder: ImageFinder) -> Iterator[tuple[str, Entry]]:
    for entry in entries:
        try:
            image = finder.find(entry.file, split)
        except BadInput:  # a file name that several classes have shows nothing
            continue
        if image:
            yield image, entry


def _find_conflict(image_list: ImageList, folder: Path, split: str) -> str | None:
    """Describe the first disagreement between a list and the class folders, if there is one."""
    entries = _entries_of(image_list, split)
    folded = {label: fold(label) for label in {entry.label for entry in entries}}
    has_captions = len(folded) > _MAX_CLASSES_PER_IMAGE * len(entries)
    only_assigns_splits = set(folded.values()) <= set(folders.SPLIT_NAMES)
    if has_captions or "" in folded or only_assigns_splits:
        return None

    label_of_folder: dict[str, str] = {}
    folder_of_label: dict[str, str] = {}
    for class_folder, label in _class_folders_of(entries, folder, split, image_list.finder):
        earlier_label = label_of_folder.setdefault(class_folder, label)
        if folded[earlier_label] != folded[label]:
            return f"{class_folder} holds both '{earlier_label}' and '{label}'"
        earlier_folder = folder_of_label.setdefault(folded[label], class_folder)
        if earlier_folder != class_folder:
            return f"'{label}' is in both {earlier_folder} and {class_folder}"

    folder_names = {fold(name) for name in label_of_folder if not is_number(name)}
    for class_folder, label in label_of_folder.items():
        if folded[label] in folder_names and folded[label] != fold(class_folder):
            return f"{class_folder} holds '{label}'"
    return None


def _class_folders_of(
    entries: list[Entry], folder: Path, split: str, finder: ImageFinder
) -> Iterator[tuple[str, str]]:
    """Yield the class folder and the listed label of each image that lies in a subfolder of `folder`."""
    prefix = f"{folder}{os.sep}"
    for image, entry in _located(entries, split, finder):
        if image.startswith(prefix):
            class_folder, separator, _ = image.removeprefix(prefix).partition(os.sep)
            if separator:
                yield class_folder, entry.label
