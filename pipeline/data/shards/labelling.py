"""Turns the samples of shards into Datasets, in the order that a folder of the same images has."""

from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline import events
from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.dataset import Dataset, renumbered
from pipeline.data.labels import is_number
from pipeline.data.readers import folders, listed_images
from pipeline.data.shards import class_names
from pipeline.data.shards.samples import Sample, Samples, is_shortened
from pipeline.data.tabular import columns, headings, image_list
from pipeline.data.tabular.columns import Columns
from pipeline.data.tabular.finder import ImageFinder
from pipeline.data.tabular.list_sample import SAMPLE_ROWS, ListSample, NotAList
from pipeline.errors import BadInput

_NO_LABEL = ("", "-1", "-1.0", "NaN")
_FOLDER = "folder in archive"
_SPLIT = "split"


class Convention(NamedTuple):
    """How the training split is labelled, which a small split may not show by itself."""

    label_column: str | None = None
    number_column: str | None = None
    """That of the class numbers, where the labels are their names."""
    name_of: dict[str, str] | None = None
    """Where the labels are numbers, the names that another column gives them. Empty if none does."""
    classes: frozenset[str] = frozenset()
    tags: tuple[str, ...] | None = None
    """Only if it is multi-label."""

    def applied_to(self, choice: ColumnChoice) -> ColumnChoice:
        if self.tags is None:
            return choice
        return replace(choice, multi_label=True, known_tags=choice.known_tags or self.tags)


class Labelled(NamedTuple):
    by_split: dict[str, Dataset]
    convention: Convention = Convention()


def datasets(
    samples: Samples,
    source: str,
    root: Path,
    split: str,
    choice: ColumnChoice,
    convention: Convention,
    *,
    may_divide: bool,
) -> Labelled:
    """Return the split's images. With `may_divide`, a column or folders of splits divide them further."""
    choice = convention.applied_to(choice)
    rows = sorted(samples.rows, key=lambda row: (row.name[:-1], row.name[-1]))
    unlabelled = Labelled({split: Dataset(source, split, [row.image for row in rows])})
    if not rows:
        return unlabelled
    table = _table(samples, rows, convention)
    sample = table._replace(rows=table.rows[:: len(rows) // SAMPLE_ROWS + 1])
    column = _columns(samples, sample, choice, convention)
    if column is None:
        return unlabelled
    column = column._replace(split=_split_column(table) if may_divide and column.split is not None else None)
    label_column = None
    if len(column.labels) == 1:
        label_column = table.written_heading[column.labels[0]]
        _clean_labels(table, column.labels[0])
        if not any(table.values(column.labels[0])):
            return unlabelled

    numbered_rows = enumerate(table.rows, start=1)
    listed = image_list.from_rows(
        sample, column, numbered_rows, ImageFinder(root), choice, split, may_be_unlabelled=True
    )
    has_groups = listed_images.takes_groups(listed)
    labels = {entry.label for entry in listed.all_entries() if entry.label}
    names = name_of = None
    if label_column == _FOLDER and len(labels) == 1:
        events.warn(f"Every image of the {split} split of {source} gets its folder's class, '{min(labels)}'.")
    if label_column != _FOLDER and all(map(is_number, labels)):
        name_of = _pairings(table, column.labels[0])
        names = _stated_names(samples, table.written_heading[column.labels[0]], root)
        names = names or _paired_names(name_of, labels, convention)
    by_split = {}
    for name, entries in listed.entries.items():
        located = [(entry.file, entry) for entry in entries]
        dataset = listed_images.dataset_of(source, name, located, listed, has_groups)
        by_split[name] = _sorted_by_class(_named(dataset, names) if names else dataset)
    classes = frozenset(name for dataset in by_split.values() for name in dataset.classes)
    number_column = None if column.number is None else table.written_heading[column.number]
    return Labelled(by_split, Convention(label_column, number_column, name_of, classes, listed.tags))


def _clean_labels(table: ListSample, column: int) -> None:
    for cells in table.rows:
        if cells[column] in _NO_LABEL:
            cells[column] = ""
        elif is_shortened(cells[column]):
            name = table.written_heading[column]
            raise ColumnError(
                f"'{name}' in {table.path} has long values, which may not be classes. If they are, add "
                f"--label-column {name}. Otherwise name another column. {table.describe_columns()}"
            )


def _table(samples: Samples, rows: list[Sample], convention: Convention) -> ListSample:
    """Return every row's cells, with columns for the split and class folders in the images' names."""
    extra = _folder_columns(rows, convention.classes)
    heading = [*samples.heading, *extra]
    table = []
    for number, row in enumerate(rows):
        cells = [row.cells.get(column, "") for column in samples.heading]
        cells[samples.image_column] = row.image
        table.append(cells + [values[number] for values in extra.values()])
    return ListSample(samples.path, 1, heading, table, samples.image_column)


def _folder_columns(rows: list[Sample], known_classes: frozenset[str]) -> dict[str, list[str]]:
    levels = zip(*{row.name[:-1] for row in rows}, strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    shared_folders = rows[0].name[:depth]

    def folders_at(level: int) -> list[str]:
        return [row.name[level] if level < len(row.name) - 1 else "" for row in rows]

    extra = {}
    if all(name.lower() in folders.SPLIT_NAMES for name in set(folders_at(depth))):
        extra[_SPLIT] = folders_at(depth)
        depth += 1
    only_class = next((name for name in reversed(shared_folders) if name in known_classes), None)
    if sum(map(folders.could_be_class, set(folders_at(depth)) - {""})) > 1:
        extra[_FOLDER] = folders_at(depth)
    elif only_class:
        extra[_FOLDER] = [only_class] * len(rows)
    return extra


def _columns(
    samples: Samples, sample: ListSample, choice: ColumnChoice, convention: Convention
) -> Columns | None:
    """Shards hold all kinds of metadata, so a column is the class only if something marks it as that."""
    as_in_training = convention.label_column if convention.label_column in sample.written_heading else None
    label_column = choice.label_column or as_in_training or samples.label_column
    if not label_column and not sample.has_label_heading and _FOLDER in sample.written_heading:
        label_column = _FOLDER
    if not label_column and not sample.has_label_heading and not samples.class_names:
        if len(samples.heading) > 1:
            events.note(
                f"No column of {sample.path} is clearly the class. If one is, name it with --label-column. "
                f"{sample.describe_columns()}"
            )
        return None
    try:
        found = columns.columns_of(sample, replace(choice, label_column=label_column))
    except NotAList:
        return None
    if convention.number_column and convention.number_column in sample.written_heading:
        return found._replace(number=sample.written_heading.index(convention.number_column))
    return found


def _split_column(table: ListSample) -> int | None:
    """A key such as 'subset' may mean something else, and shards cannot be edited as a list can."""
    candidates = headings.find_columns(table.heading, table.every_column, headings.SPLIT)
    for column in candidates:
        if any(cell.lower() in folders.SPLIT_NAMES for cell in table.values(column)):
            return column
    events.warn(
        f"Ignoring the column '{table.written_heading[candidates[0]]}' of {table.path}, since none of its "
        "values is train, val or test."
    )
    return None


def _stated_names(samples: Samples, heading: str, root: Path) -> tuple[str, ...] | None:
    return samples.class_names.get(heading) or class_names.beside(samples.path, root, heading)


def _pairings(table: ListSample, column: int) -> dict[str, str]:
    """Return each number's class folder or class name, if a column goes one to one with the numbers."""
    others = headings.find_columns(table.heading, list(table.every_column), f"{headings.LABEL}|{_FOLDER}")
    for other in others:
        pairs = {(cells[column], cells[other]) for cells in table.rows if cells[column]}
        name_of = dict(pairs)
        names = set(name_of.values()) - {""}
        if len(name_of) == len(names) == len(pairs) and not all(map(is_number, names)):
            return name_of
    return {}


def _paired_names(own: dict[str, str], numbers: set[str], convention: Convention) -> tuple[str, ...] | None:
    """Return the names if they number the classes from 0. The training split fills in absent ones."""
    if convention.name_of == {}:  # a few images can pair up by chance
        return None
    for name_of in (own, (convention.name_of or {}) | own):
        names = tuple(name_of.get(str(number), "") for number in range(len(name_of)))
        if numbers <= name_of.keys() and all(names) and len(set(names)) == len(names):
            return names
    return None


def _named(dataset: Dataset, names: tuple[str, ...]) -> Dataset:
    assert dataset.targets is not None
    numbers = np.array(list(map(int, dataset.classes)))
    if numbers.max() >= len(names):
        raise BadInput(
            f"{dataset.describe()} has the class number {numbers.max()}, and its {len(names):,} class names "
            f"are numbered from 0 to {len(names) - 1}. Correct the names, or the labels."
        )
    return replace(dataset, targets=renumbered(dataset.targets, numbers, len(names)), classes=names)


def _sorted_by_class(dataset: Dataset) -> Dataset:
    assert dataset.targets is not None
    if dataset.is_multi_label:
        return dataset
    _, rank_of_class = np.unique(dataset.classes, return_inverse=True)
    return dataset.take(np.argsort(rank_of_class[dataset.targets], kind="stable"))
