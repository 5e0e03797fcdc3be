"""Chooses the training, validation, calibration and test images, so that the test images stay unseen.

The bundle lists the content hash of every image that has influenced the model, under `roles/`.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import events
from pipeline.bundle.manifest import Provenance
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, DatasetSplits, ranks_within_class
from pipeline.data.readers import fake
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput

TRAINING = "roles/training.txt"
VALIDATION = "roles/judging.txt"
CALIBRATION = "roles/calibration.txt"
INHERITED = "roles/inherited.txt"
"""The training images of the bundle that this one was fine-tuned from."""
PRECISION_VALIDATION = "roles/precision-judging.txt"
"""The validation images that choose between int8 recipes."""

CALIBRATION_IMAGES = 256
_INT8_VALIDATION_IMAGES = 512
_MIN_UNSEEN_VALIDATION_IMAGES = 100
_CALIBRATION_FRACTION = 0.6  # of a pool that is too small for both calibration and validation
# More than are needed, but not the whole split: each candidate is hashed to learn whether it is a test image.
_CANDIDATES = 8 * CALIBRATION_IMAGES
_VALIDATION_FRACTION = 0.1
_TEST_FRACTION = 0.2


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


def record(bundle: Bundle, list_name: str, images: Dataset, *, is_held_out: bool = False) -> None:
    """Store the images' hashes in the bundle, with where they came from."""
    settings = {
        "source": images.source,
        "split": images.split,
        "images": len(images),
        "carved": is_held_out,
        "fingerprint": images.fingerprint,
    }
    write(bundle, list_name, images.digests, Provenance(settings=settings))


def write(bundle: Bundle, list_name: str, digests: list[str], made_from: Provenance) -> None:
    """Store a list of hashes in the bundle, unless it is there already."""
    if not bundle.is_current(list_name, made_from.settings):
        with bundle.writing(list_name, made_from) as (temporary, _):
            temporary.write_bytes("".join(f"{digest}\n" for digest in digests).encode())


def recorded(bundle: Bundle, *list_names: str) -> set[str]:
    """Return the hashes in any of these lists. A list that the bundle lacks counts as empty."""
    present = [name for name in list_names if name in bundle.manifest.files]
    return {digest for name in present for digest in _read_list(bundle, name)}


def _read_list(bundle: Bundle, list_name: str) -> list[str]:
    return bundle.verified(list_name).read_text().split()


def for_training(data: DatasetSplits, *, needs_labels: bool = True) -> TrainingSplits:
    """Return the training and validation images. Validation images are held out if the data has none."""
    if data.source == FAKE:
        events.note("These images are generated and their labels mean nothing, so only the speed counts.")
        data = fake.with_labels()
    has_labels = data.first_of("train", "val").targets is not None
    if not has_labels:
        if needs_labels:
            raise BadInput(
                f"{data.source} has no labels to train on. Put its images in a folder for each class."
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
    """Split off validation images. Test images are only left out: `for_scoring` finds them by elimination."""
    no_images = np.zeros(len(images), np.bool_)
    is_validation = _stratified_mask(images, _VALIDATION_FRACTION, excluded=no_images)
    is_test = (
        _stratified_mask(images, _TEST_FRACTION, excluded=is_validation) if needs_test_set else no_images
    )
    if not is_validation.any() or (needs_test_set and not is_test.any()):
        raise BadInput(f"{source} has too few images in each class to hold some out. Add more.")
    training = images.take(np.flatnonzero(~(is_validation | is_test)))
    validation = images.take(np.flatnonzero(is_validation))

    if needs_test_set:
        counts = f"{len(training):,} training, {len(validation):,} validation and {is_test.sum():,} test"
    else:
        counts = f"{len(training):,} training and {len(validation):,} validation"
    events.note(f"{source} has no validation split, so one is held out with a fixed seed: {counts} images.")
    return TrainingSplits(training, validation, is_held_out=True)


def _stratified_mask(images: Dataset, fraction: float, excluded: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Pick a seeded fraction of each class: at least one image, but never the last that is not excluded."""
    assert images.targets is not None
    order = images.stratified_order()
    available = order[~excluded[order]]
    available_targets = images.targets[available]
    class_sizes = np.bincount(images.targets)
    quotas = np.maximum(np.round(class_sizes * fraction), 1)
    quotas = np.minimum(quotas, np.bincount(available_targets, minlength=len(class_sizes)) - 1)
    mask = np.zeros_like(excluded)
    mask[available] = ranks_within_class(available_targets) < quotas[available_targets]
    return mask


def for_testing(bundle: Bundle, data: DatasetSplits, split: str | None = None) -> Dataset:
    """Return the test images: the test or validation split, or what training left of the only split."""
    if split:
        return data.split(split)
    images = data.first_of("test", "val")
    training = bundle.manifest.files.get(TRAINING)
    if training and training.made_from.settings["carved"] and len(data.readers) == 1:
        # Each step is skipped if it would leave no images.
        unused = images.without(recorded(bundle, TRAINING, VALIDATION)) or images
        return unused.without(recorded(bundle, INHERITED)) or unused
    return images


def for_int8(bundle: Bundle, data: DatasetSplits, test_set: Dataset | None) -> CalibrationSplits:
    """Return int8's calibration and validation images. None is a test image, unless no others exist."""
    if data.source == FAKE:
        raise BadInput(
            "int8 ranges taken from fake images do not hold on real ones. Name real --calibration."
        )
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
        unseen = pool.without(set(pool.digests) - recorded(bundle, VALIDATION))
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
    digests = _read_list(bundle, list_name)
    split = data.first_of(bundle.manifest.files[list_name].made_from.settings["split"])
    for pool in (split.sample(_CANDIDATES), split):  # the sample first, since it is quicker to hash
        index_of = {digest: index for index, digest in enumerate(pool.digests)}
        if index_of.keys() >= set(digests):
            return pool.take(np.array([index_of[digest] for digest in digests]))
    return None
