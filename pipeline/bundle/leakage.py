"""Describes data leakage: images that a model is scored on, and that it has seen in some form."""

from collections.abc import Iterable

import numpy as np

from pipeline.bundle.image_lists import ImageList
from pipeline.data.dataset import Dataset, Indices
from pipeline.data.identities import Identities
from pipeline.data.near_duplicates import NO_MATCH

MAX_SEARCHED = 5000
_EXAMPLES = 3


def describe(training: ImageList, images: Dataset, role: str) -> list[str]:
    """Return a warning for each way in which these `role` images repeat the training images."""
    training_digests = set(training.digests)
    leaked = {digest for digest in images.digests if digest in training_digests}
    known = training.identities
    searched = Identities.of(_to_search(images, leaked)) if known else None
    if known is None or searched is None:
        return _of_same_images(images, leaked, role, examples="")

    same, near = known.match(searched)
    leaked |= set(searched.digests[same != NO_MATCH].tolist())
    warnings = _of_same_images(images, leaked, role, _examples(searched, known, same))
    near_count = np.count_nonzero(near != NO_MATCH)
    if near_count:
        which = f"{role} images" if len(searched) == len(images) else f"{role} images that were compared"
        warnings.append(
            f"Data leakage: {near_count:,} of the {len(searched):,} {which} are near duplicates of training "
            f"images, so accuracy may be overestimated.{_examples(searched, known, near)} Remove them, or "
            "keep each subject in one split with a list and --group-column."
        )
    return warnings + _of_shared_groups(images, known, role)


def _to_search(images: Dataset, leaked: set[str]) -> Dataset:
    """Return a sample to decode, with a few of the known copies in it so that they can be named."""
    if len(images) <= MAX_SEARCHED:
        return images
    copies = [index for index, digest in enumerate(images.digests) if digest in leaked][:_EXAMPLES]
    return images.take(np.union1d(images.stratified_order()[:MAX_SEARCHED], np.array(copies, np.int64)))


def _of_same_images(images: Dataset, leaked: set[str], role: str, examples: str) -> list[str]:
    count = sum(digest in leaked for digest in images.digests)
    if not count:
        return []
    return [
        f"Data leakage: {count:,} of the {len(images):,} {role} images are also in the training set, so "
        f"accuracy is overestimated.{examples}"
    ]


def _of_shared_groups(images: Dataset, known: Identities, role: str) -> list[str]:
    if images.groups is None:
        return []
    is_shared = known.shares_group_with(images.groups)
    if not is_shared.any():
        return []
    examples = _for_example(np.unique(images.groups[is_shared])[:_EXAMPLES])
    return [
        f"Data leakage: {is_shared.sum():,} of the {len(images):,} {role} images are in groups that also "
        f"have training images, so accuracy may be overestimated.{examples} Put each group in one split."
    ]


def _examples(images: Identities, known: Identities, matches: Indices) -> str:
    indices = np.flatnonzero(matches != NO_MATCH)[:_EXAMPLES]
    pairs = [(images.names[index], known.names[matches[index]]) for index in indices]
    return _for_example(name if name == other else f"{name} and {other}" for name, other in pairs)


def _for_example(examples: Iterable[str]) -> str:
    listed = "; ".join(examples)
    return f" For example: {listed}." if listed else ""
