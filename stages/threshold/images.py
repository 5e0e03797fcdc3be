"""Chooses the images that a threshold is fitted on, those that check it, and those that count as known."""

from typing import NamedTuple

import numpy as np

from pipeline import events
from pipeline.bundle import image_lists
from pipeline.bundle.image_lists import COMPRESSION, INHERITED, TRAINING, VALIDATION
from pipeline.data import holdout
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput
from pipeline.precisions.registry import PRECISIONS
from stages.bench import evaluation_set
from stages.common.context import Context

MAX_KNOWN = 2000
_MIN_KNOWN = 50


class ThresholdImages(NamedTuple):
    validation: Dataset
    test: Dataset
    known: Dataset | None
    """A sample of the training images, or None if the data has too few of them."""


def choose(context: Context, precision: str) -> ThresholdImages:
    data = context.data.splits
    test = context.data.test_set
    if data is None or test is None or test.targets is None or test.source == FAKE:
        raise BadInput(
            "A threshold needs labelled images. Add --data FOLDER, with a folder for each class in it."
        )
    bundle = context.bundle
    if PRECISIONS[precision].needs_calibration:
        test = evaluation_set.without_calibration(test, context.calibration.digests())
    evaluation_set.check(context, test)

    pool = data.first_of("train", "val")
    if "val" in data.readers and test.split != "val":
        validation = data.split("val")
    else:
        held_out = image_lists.recognized(bundle, pool, VALIDATION)
        validation = pool.take(np.flatnonzero([digest in held_out for digest in pool.digests]))
    validation = _unseen(context, validation).without(set(test.digests))
    if not validation or validation.targets is None:
        validation, test = _halves(_unseen(context, test))

    limit = context.data_options.limit
    known = pool.sample(2 * MAX_KNOWN).without({*validation.digests, *test.digests}).sample(MAX_KNOWN)
    return ThresholdImages(
        validation.sample(limit), test.sample(limit), known if len(known) >= _MIN_KNOWN else None
    )


def _unseen(context: Context, images: Dataset) -> Dataset:
    """Leave out the images that the model was trained on: it is too sure of those, and too often right."""
    if not images:
        return images
    unseen = images.without(image_lists.recognized(context.bundle, images, TRAINING, INHERITED, COMPRESSION))
    if len(unseen) < len(images):
        events.note(
            f"Left out {len(images) - len(unseen):,} image(s) of {images.describe()} "
            "that trained or compressed the model."
        )
    return unseen


def _halves(images: Dataset) -> tuple[Dataset, Dataset]:
    if len(images) < 2:
        raise BadInput(
            f"{images.describe()} has no images that the model has not seen. Name others with --data."
        )
    events.note(
        f"There is no validation set apart from the test images, so half of {images.describe()} fits the "
        "threshold, and the other half checks it."
    )
    shuffled = images.take(images.stratified_order())  # files that are next to each other are often alike
    folds = holdout.folds(shuffled, 2)
    return shuffled.take(np.flatnonzero(folds == 0)), shuffled.take(np.flatnonzero(folds == 1))
