"""Chooses the training, validation, calibration and test images, so that the test images stay unseen."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline import events
from pipeline.bundle import image_lists
from pipeline.bundle.image_lists import COMPRESSION, INHERITED, TRAINING, VALIDATION
from pipeline.bundle.store import Bundle
from pipeline.data import holdout
from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.data.readers import fake
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput

CALIBRATION_IMAGES = 256
_INT8_VALIDATION_IMAGES = 512
_MIN_UNSEEN_VALIDATION_IMAGES = 100
_CALIBRATION_FRACTION = 0.6  # of a pool that is too small for both calibration and validation
# More than are needed, but not the whole split: each candidate is hashed to learn whether it is a test image.
_CANDIDATES = 8 * CALIBRATION_IMAGES


class TrainingSplits(NamedTuple):
    training: Dataset
    validation: Dataset
    is_held_out: bool
    """Whether the validation images were held out from the training split."""


class CalibrationSplits(NamedTuple):
    calibration: Dataset
    validation: Dataset
    is_held_out: bool
    """Whether both were taken from the test images, for lack of any others."""


def for_training(data: DatasetSplits, *, needs_labels: bool = True) -> TrainingSplits:
    """Return the training and validation images. Validation images are held out if the data has none."""
    if data.source == FAKE:
        events.note("These images are generated and their labels mean nothing, so only the speed counts.")
        data = fake.with_labels()
    has_labels = data.first_of("train", "val").targets is not None
    if not has_labels:
        if needs_labels:
            in_shards = ", inside the archives, or name the column of classes with --label-column"
            raise BadInput(
                f"{data.source} has no labels to train on. Put its images in a folder for each class"
                f"{in_shards if data.is_table else ''}."
            )
        data = data.map(_with_one_class)
    images = data.first_of("train", "val")
    other_splits = [name for name in ("val", "test") if name in data.readers and name != images.split]
    if other_splits and (other_splits[0] == "val" or data.validates_on_test):
        return TrainingSplits(images, data.split(other_splits[0]), is_held_out=False)
    return _hold_out(data.source, images, needs_test_set=has_labels and not other_splits)


def _with_one_class(images: Dataset) -> Dataset:
    return replace(images, targets=np.zeros(len(images), np.int64), classes=("",))


def _hold_out(source: str, images: Dataset, *, needs_test_set: bool) -> TrainingSplits:
    """Split off validation images. Test images are only left out: `for_testing` finds them by elimination."""
    is_validation, is_test = holdout.choose(images, needs_test_set=needs_test_set)
    if not is_validation.any() or (needs_test_set and not is_test.any()):
        if images.groups is None:
            raise BadInput(f"{source} has too few images in each class to hold some out. Add more.")
        raise BadInput(
            f"{source} has too few groups in each class to hold some out. Add more, or if the images of a "
            "group are independent, add --group-column none."
        )
    training = images.take(np.flatnonzero(~(is_validation | is_test)))
    validation = images.take(np.flatnonzero(is_validation))

    if needs_test_set:
        counts = f"{len(training):,} training, {len(validation):,} validation and {is_test.sum():,} test"
    else:
        counts = f"{len(training):,} training and {len(validation):,} validation"
    by_group = "" if images.groups is None else " Each group is in one split."
    events.note(
        f"{source} has no validation split, so one is held out with a fixed seed: {counts} images.{by_group}"
    )
    return TrainingSplits(training, validation, is_held_out=True)


def for_testing(bundle: Bundle, data: DatasetSplits, split: str | None = None) -> Dataset:
    """Return the test images: the test or validation split, or what training left of the only split."""
    if split:
        return data.split(split)
    images = data.first_of("test", "val")
    if COMPRESSION in bundle.manifest.files:
        images = images.without(image_lists.recognized(bundle, images, COMPRESSION)) or images
    if not is_split_by_elimination(bundle, data):
        return images
    # Each step is skipped if it would leave no images.
    unused = images.without(image_lists.recognized(bundle, images, TRAINING, VALIDATION)) or images
    if unused.source == image_lists.settings_of(bundle, TRAINING)["source"]:
        unused = _without_training_groups(bundle, unused) or unused
    return unused.without(image_lists.recognized(bundle, unused, INHERITED)) or unused


def is_split_by_elimination(bundle: Bundle, data: DatasetSplits) -> bool:
    """Whether the test images of this data are those that training did not use."""
    return len(data.readers) == 1 and bool(image_lists.settings_of(bundle, TRAINING).get("carved"))


def _without_training_groups(bundle: Bundle, images: Dataset) -> Dataset:
    """Leave out the other images of the subjects in training, which were added later or cut by --limit."""
    training = image_lists.identities_in(bundle, TRAINING) if images.groups is not None else None
    if images.groups is None or training is None:
        return images
    return images.take(np.flatnonzero(~training.shares_group_with(images.groups)))


def for_int8(bundle: Bundle, data: DatasetSplits, test_set: Dataset | None) -> CalibrationSplits:
    """Return int8's calibration and validation images. None is a test image, unless no others exist."""
    if data.source == FAKE:
        raise BadInput("Ranges taken from fake images do not hold on real ones. Name real --calibration.")
    candidates = data.first_of("train", "val").sample(_CANDIDATES)
    test_digests = set(test_set.digests) if test_set else set()
    pool = candidates.without(test_digests)
    if test_set and candidates.describe() != test_set.describe():
        _warn_of_overlap(candidates, overlap=len(candidates) - len(pool))
    from_test_set = not pool
    if from_test_set:
        one_fifth = max(1, len(candidates) // 5)
        pool = candidates.sample(min(CALIBRATION_IMAGES + _INT8_VALIDATION_IMAGES, one_fifth))

    # Validate on images that did not train the model: it is too sure of those for them to show int8's cost.
    if pool.split == "train" and "val" in data.readers:
        unseen = data.split("val").sample(_CANDIDATES).without(test_digests | set(pool.digests))
    else:
        unseen = pool.without(set(pool.digests) - image_lists.recognized(bundle, pool, VALIDATION))
    rest = pool.without(set(unseen.digests))
    if len(unseen) >= _MIN_UNSEEN_VALIDATION_IMAGES and rest:
        calibration = rest.sample(CALIBRATION_IMAGES)
        validation = unseen
    else:
        calibration = pool.sample(min(CALIBRATION_IMAGES, math.ceil(_CALIBRATION_FRACTION * len(pool))))
        validation = pool.without(set(calibration.digests)) or calibration
    validation = validation.take(validation.stratified_order()[:_INT8_VALIDATION_IMAGES])
    return CalibrationSplits(calibration, validation, is_held_out=from_test_set)


def _warn_of_overlap(candidates: Dataset, overlap: int) -> None:
    if overlap == len(candidates):
        events.warn(f"All the images of {candidates.describe()} are also in the test set.")
    elif overlap:
        events.warn(
            f"{overlap:,} image(s) of {candidates.describe()} are also in the test set, so they are not used "
            "to calibrate int8."
        )


def find_recorded(bundle: Bundle, list_name: str, data: DatasetSplits) -> Dataset | None:
    """Return the images of a stored list in its order, or None if `data` no longer has them all."""
    digests = image_lists.digests_in(bundle, list_name)
    split = data.first_of(image_lists.settings_of(bundle, list_name)["split"])
    for pool in (split.sample(_CANDIDATES), split):  # the sample first, since it is quicker to hash
        index_of = {digest: index for index, digest in enumerate(pool.digests)}
        if index_of.keys() >= set(digests):
            return pool.take(np.array([index_of[digest] for digest in digests]))
    return None
