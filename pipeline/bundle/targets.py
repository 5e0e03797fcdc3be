"""A data set's classes as the model numbers them."""

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.data.labels import Labels, is_number
from pipeline.errors import BadInput


def targets_for(bundle: Bundle, images: Dataset) -> Indices | None:
    """Each image's class as the model numbers them, or None if the images have no labels."""
    if images.targets is None:
        return None
    labels, outputs = bundle.manifest.labels, bundle.manifest.architecture.classes
    if labels is None and len(classes := images.classes_for(outputs)) == outputs:
        mapping = ", ".join(f"{index} = {name}" for index, name in enumerate(classes[:12]))
        events.note(
            f"The model has no labels, so it takes the data's in order: {mapping}{', ...' * (outputs > 12)}."
        )
        if all(map(is_number, classes)) and list(classes) != sorted(classes, key=int):
            events.warn(
                "The folders are numbers, and are taken in ImageFolder's order, in which 10 comes before 2. "
                "If they are class numbers, load the model with --labels and a file of 0, 1, 2 and so on."
            )
        return renumber(images, Labels(classes))
    if labels is None and not all(map(is_number, images.classes)):
        raise BadInput(
            f"The model has {outputs:,} outputs and no labels, and {images.describe()} has "
            f"{len(images.classes):,} classes. Load the model again with --labels FILE."
        )
    return renumber(images, labels or Labels(tuple(map(str, range(outputs)))))


def renumber(images: Dataset, labels: Labels) -> Indices:
    assert images.targets is not None
    present, positions = np.unique(images.targets, return_inverse=True)
    return np.array(labels.indices_of([images.classes[index] for index in present]), np.int64)[positions]
