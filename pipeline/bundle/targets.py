"""Maps a data set's classes to a model's output indices."""

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.data.labels import Labels, UnknownClass, is_number
from pipeline.errors import BadInput

_MAX_CLASSES_SHOWN = 12


def targets_for(bundle: Bundle, images: Dataset) -> Indices | None:
    """Return the model's output index for each image's class, or None if the images have no labels."""
    if images.targets is None:
        return None
    labels = bundle.manifest.labels or _infer_labels(images, bundle.manifest.architecture.classes)
    try:
        return renumber(images, labels)
    except UnknownClass as error:
        raise BadInput(f"{error} To score only the other classes, add --skip-unknown.") from error


def without_unknown_classes(bundle: Bundle, images: Dataset) -> tuple[Dataset, dict[str, int]]:
    """Return the images of the classes that the model has, and how many each other class had."""
    labels = bundle.manifest.labels
    if images.targets is None or labels is None:
        return images, {}
    present, counts = np.unique(images.targets, return_counts=True)
    names = [images.classes[index] for index in present]
    known = labels.matching(names)
    if not known:
        raise BadInput(
            f"The model has none of the classes of {images.describe()}, such as '{names[0]}'. Rename the "
            "folders, or give the model its labels with `pipe load --labels`."
        )
    unknown = {name: int(count) for name, count in zip(names, counts, strict=True) if name not in known}
    is_kept = np.isin(images.targets, present[[name in known for name in names]])
    return images.take(np.flatnonzero(is_kept)), unknown


def renumber(images: Dataset, labels: Labels) -> Indices:
    """Return the index in `labels` of each image's class. Only the classes that occur must be in `labels`."""
    assert images.targets is not None
    present, positions = np.unique(images.targets, return_inverse=True)
    indices = labels.indices_of([images.classes[index] for index in present])
    return np.array(indices, np.int64)[positions]


def _infer_labels(images: Dataset, outputs: int) -> Labels:
    """Label a model that has none: by position if the counts match, or else by class number."""
    classes = images.classes_for(outputs)
    if len(classes) == outputs:
        _report_order(classes)
        return Labels(classes)
    if all(map(is_number, images.classes)):
        return Labels(tuple(map(str, range(outputs))))
    raise BadInput(
        f"The model has {outputs:,} outputs and no labels, and {images.describe()} has "
        f"{len(images.classes):,} classes. Load the model again with --labels FILE."
    )


def _report_order(classes: tuple[str, ...]) -> None:
    mapping = ", ".join(f"{index} = {name}" for index, name in enumerate(classes[:_MAX_CLASSES_SHOWN]))
    if len(classes) > _MAX_CLASSES_SHOWN:
        mapping += ", ..."
    events.note(f"The model has no labels, so it takes the data's classes in order: {mapping}.")
    if all(map(is_number, classes)) and list(classes) != sorted(classes, key=int):
        events.warn(
            "The folders are numbers, and are taken in ImageFolder's order, in which 10 comes before 2. "
            "If they are class numbers, load the model with --labels and a file of 0, 1, 2 and so on."
        )
