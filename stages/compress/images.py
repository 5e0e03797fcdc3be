"""Divides the images that are not for testing: some fit the cheap models, and the rest choose one."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline import events
from pipeline.bundle import image_lists
from pipeline.bundle.image_lists import COMPRESSION, INHERITED, TRAINING, ImageList
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import targets_for, without_unknown_classes
from pipeline.compress.selection import Mask, images_needed
from pipeline.data import holdout
from pipeline.data.dataset import ALL_SPLIT, Dataset, Indices
from pipeline.data.identities import Identities
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput, CheckFailed
from stages.common.context import Context

_MAX_OF_EACH_SPLIT = 20_000
_MAX_VALIDATION = 4000
_FOLDS = 6
_MAX_FITTING_FOLDS = 4
_MIN_FITTING_PER_CLASS = 5
_AMPLE = 4  # times the fewest validation images that can do


class CompressionImages(NamedTuple):
    """Targets are the model's output indices. Each set is shuffled, so any first part is a fair sample."""

    fitting: Dataset
    """Empty if there are too few images to fit a head."""
    validation: Dataset
    """The unseen images come first."""
    is_seen: Mask
    """Whether the original was, or may have been, trained on each validation image."""
    used: ImageList
    """All that the new bundle must not be tested on."""


def choose(context: Context, budget: float, student: Bundle | None = None) -> CompressionImages:
    """`student` is the bundle that the student comes from. Its own training images do not validate it."""
    parts = _parts_apart_from_test_set(context)
    samples = [part.sample(_MAX_OF_EACH_SPLIT) for part in parts]
    is_seen = np.concatenate([_is_seen(context.bundle, sample) for sample in samples])
    pool = _joined(context.bundle, samples)
    order = pool.stratified_order()[: context.data_options.limit]
    pool = pool.take(order)
    is_seen = is_seen[order]
    lists = image_lists.inheritable(student, TRAINING, INHERITED, COMPRESSION) if student else []
    of_student = ImageList.read(student, *lists) if student and lists else ImageList([])
    known = image_lists.recognized(student, pool, *lists) if student and lists else set()
    may_validate = np.array([digest not in known for digest in pool.digests])
    needed = images_needed(budget)
    if may_validate.sum() < needed:
        left_out = "the test set" if may_validate.all() else "the test set and the student's training set"
        remedy = "Raise --limit" if len(pool) == context.data_options.limit else "Add images"
        raise CheckFailed(
            f"{may_validate.sum():,} images, apart from {left_out}, are too few to choose a model safely. "
            f"A budget of {100 * budget:g}% needs at least {needed:,}, and about {_AMPLE * needed:,} to gain "
            f"much. They need no labels. {remedy}, or lower --keep-accuracy."
        )
    is_fitting = _for_fitting(
        pool, is_seen, may_validate, context.bundle.manifest.architecture.classes, needed
    )
    unseen_first = np.argsort(is_seen, kind="stable")
    validation = unseen_first[(may_validate & ~is_fitting)[unseen_first]][:_MAX_VALIDATION]
    return CompressionImages(
        pool.take(np.flatnonzero(is_fitting)),
        pool.take(validation),
        is_seen[validation],
        _list_of_used(context, parts, of_student),
    )


def _parts_apart_from_test_set(context: Context) -> list[Dataset]:
    data = context.data.splits
    test = context.data.test_set
    if data is None or test is None or data.source == FAKE:
        raise BadInput("Compression needs real images, with or without labels. Add --data FOLDER.")
    splits = [data.split(name) for name in ("val", "train", ALL_SPLIT) if name in data.readers]
    if context.data_options.skip_unknown:
        splits = [without_unknown_classes(context.bundle, split)[0] for split in splits]
    taken = set(test.digests)
    parts = []
    for split in splits:
        part = split.sample(_MAX_OF_EACH_SPLIT).without(taken)
        taken.update(part.digests)
        if part:
            parts.append(part)
    if parts:
        return parts
    events.note(
        f"There are no images apart from {test.describe()}, so two thirds of it choose the model. The new "
        "bundle is tested on the rest."
    )
    shuffled = test.take(test.stratified_order())
    return [shuffled.take(np.flatnonzero(_folds(shuffled, 3)))]


def _list_of_used(context: Context, parts: list[Dataset], of_student: ImageList) -> ImageList:
    """List the parts whole, since an image that the search had no time for may share a subject with one."""
    test_set = context.data.test_set
    assert test_set is not None
    digests = [digest for part in parts for digest in part.digests]
    is_from_test_set = not set(test_set.digests).isdisjoint(digests)
    # Only those could come back as test images, once they are saved again.
    identities = Identities.of(parts[0]) if is_from_test_set and not of_student.digests else None
    digests = list(dict.fromkeys(digests + of_student.digests))
    settings = {"source": test_set.source, "images": len(digests), "carved": is_from_test_set}
    return ImageList(digests, settings, identities)


def _is_seen(bundle: Bundle, images: Dataset) -> Mask:
    """With no record of the training images, any that is not in a validation or test split may be one."""
    if TRAINING not in bundle.manifest.files:
        return np.full(len(images), images.split not in ("val", "test"))
    seen = image_lists.recognized(bundle, images, TRAINING, INHERITED)
    return np.array([digest in seen for digest in images.digests])


def _joined(bundle: Bundle, parts: list[Dataset]) -> Dataset:
    first = parts[0]
    paths = [path for part in parts for path in part.paths or ()]
    images = paths or np.concatenate([part.images for part in parts])
    groups = [np.full(len(part), "") if part.groups is None else part.groups for part in parts]
    classes = tuple(map(bundle.label, range(bundle.manifest.architecture.classes)))
    return Dataset(
        first.source, ALL_SPLIT, images, _targets(bundle, parts), classes, groups=np.concatenate(groups)
    )


def _targets(bundle: Bundle, parts: list[Dataset]) -> Indices | None:
    targets = [targets_for(bundle, part) for part in parts]
    labelled = [of_part for of_part in targets if of_part is not None]
    if len(labelled) == len(parts):
        return np.concatenate(labelled)
    events.note("The images are used without labels, so the original's own answers stand in for them.")
    return None


def _for_fitting(pool: Dataset, is_seen: Mask, may_validate: Mask, classes: int, needed: int) -> Mask:
    """Take as many as leave the validation set ample, and seen images if there are enough of them."""
    folds = _folds(pool, _FOLDS)
    is_available = is_seen if is_seen.mean() >= 0.5 else np.ones_like(is_seen)
    for count in range(_MAX_FITTING_FOLDS, 0, -1):
        is_fitting = (is_available & (folds < count)) | ~may_validate
        if (~is_fitting).sum() >= _AMPLE * needed:
            break
    is_enough = is_fitting.sum() >= _MIN_FITTING_PER_CLASS * classes and (~is_fitting).sum() >= needed
    return is_fitting if is_enough else np.zeros_like(is_fitting)


def _folds(images: Dataset, count: int) -> Indices:
    targets = np.zeros(len(images), np.int64) if images.targets is None else images.targets
    return holdout.folds(replace(images, targets=targets), count)
