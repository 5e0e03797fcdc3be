"""Chooses the images that a threshold is fitted on, those that check it, and those that count as known."""

from typing import NamedTuple

import numpy as np

from pipeline import events
from pipeline.bundle import image_lists
from pipeline.bundle.image_lists import COMPRESSION, INHERITED, TRAINING, VALIDATION
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import without_unknown_classes
from pipeline.data import holdout
from pipeline.data.dataset import ALL_SPLIT, Dataset
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Preprocess
from pipeline.precisions.registry import PRECISIONS
from stages.bench import evaluation_set
from stages.common.context import Context

MAX_KNOWN = 2000
_MIN_KNOWN = 50
_BLANKS = 4  # of each kind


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
    if validation and context.data_options.skip_unknown:
        validation = without_unknown_classes(bundle, validation)[0]
    validation = _distinct(_unseen(context, validation).without(set(test.digests)))
    if not validation or validation.targets is None:
        validation, test = _halves(_distinct(_unseen(context, test)))
    _warn_of_few_groups(validation)

    limit = context.data_options.limit
    known = (
        _of_own_classes(bundle, pool)
        .sample(2 * MAX_KNOWN)
        .without({*validation.digests, *test.digests})
        .sample(MAX_KNOWN)
    )
    return ThresholdImages(
        validation.sample(limit), test.sample(limit), known if len(known) >= _MIN_KNOWN else None
    )


def blanks(preprocess: Preprocess) -> Dataset:
    """Return images of noise and of one colour, which no threshold should accept."""
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (_BLANKS, *preprocess.size, 3), np.uint8)
    plain = np.broadcast_to(random.integers(0, 256, (_BLANKS, 1, 1, 3), np.uint8), noise.shape)
    return Dataset("blanks", ALL_SPLIT, np.concatenate([noise, plain]))


def _of_own_classes(bundle: Bundle, images: Dataset) -> Dataset:
    """Images of a class that the model lacks must not count as familiar."""
    return without_unknown_classes(bundle, images)[0]


def _distinct(images: Dataset) -> Dataset:
    """Leave out copies of a file, which are no further evidence."""
    _, firsts = np.unique(images.digests, return_index=True)
    if len(firsts) == len(images):
        return images
    events.note(f"Left out {len(images) - len(firsts):,} exact copies among {images.describe()}.")
    return images.take(np.sort(firsts))


def _warn_of_few_groups(images: Dataset) -> None:
    if images.groups is None:
        return
    subjects = len(set(images.groups.tolist()) - {""}) + int((images.groups == "").sum())
    if 2 * subjects < len(images):
        events.warn(
            f"The {len(images):,} validation images show only {subjects:,} subjects. The promise counts each "
            "image as independent, so it is less sure than it says."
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
