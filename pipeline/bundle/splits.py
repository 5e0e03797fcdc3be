"""Which images train, judge, calibrate and score a model, so that it is scored on ones it never saw.

The bundle keeps a content hash of every image that has shaped it, under `roles/`.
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

TRAINING, VALIDATION, CALIBRATION = (f"roles/{role}.txt" for role in ("training", "judging", "calibration"))
INHERITED = "roles/inherited.txt"
"""What trained the bundle that this one was fine-tuned from."""
PRECISION_VALIDATION = "roles/precision-judging.txt"
"""What chooses between int8 recipes, and between tunings."""
CALIBRATION_IMAGES, INT8_JUDGES = 256, 512
_CALIBRATING_SHARE = 0.6  # of a pool that is too small for both
_FEWEST_UNSEEN_JUDGES = 100
# More than are needed, but not the whole split: each candidate is read to learn whether it is scored.
_CANDIDATES = 8 * CALIBRATION_IMAGES
_SCORED_SHARE, _JUDGED_SHARE = 0.2, 0.1


class TrainingSplits(NamedTuple):
    training: Dataset
    validation: Dataset
    carved: bool


class CalibrationSplits(NamedTuple):
    calibration: Dataset
    validation: Dataset
    carved: bool
    """Whether they were taken from the images that would otherwise be scored."""


def record(bundle: Bundle, role: str, images: Dataset, *, carved: bool = False) -> None:
    settings = {"source": images.source, "split": images.split, "images": len(images), "carved": carved}
    made_from = Provenance(settings=settings | {"fingerprint": images.fingerprint})
    write(bundle, role, images.digests, made_from)


def write(bundle: Bundle, role: str, digests: list[str], made_from: Provenance) -> None:
    if not bundle.is_current(role, made_from.settings):
        with bundle.writing(role, made_from) as (temporary, _):
            temporary.write_bytes("".join(f"{digest}\n" for digest in digests).encode())


def recorded(bundle: Bundle, *roles: str) -> set[str]:
    """The hashes of the images that have had any of these roles."""
    present = [role for role in roles if role in bundle.manifest.files]
    return {digest for role in present for digest in bundle.verified(role).read_text().split()}


def for_training(data: DatasetSplits, *, needs_labels: bool = True) -> TrainingSplits:
    if data.source == FAKE:
        events.note("These images are generated and their labels mean nothing, so only the speed counts.")
        data = fake.with_labels()
    images = data.first_of("train", "val")
    is_scorable = images.targets is not None
    if not (is_scorable or needs_labels):
        data = data.changed(
            lambda split: replace(split, targets=np.zeros(len(split), np.int64), classes=("",))
        )
        images = data.first_of("train", "val")
    if images.targets is None:
        raise BadInput(f"{data.source} has no labels to train on. Put its images in a folder for each class.")
    others = [name for name in ("val", "test") if name in data.readers and name != images.split]
    if others and (others[0] == "val" or data.judged_on_test):
        return TrainingSplits(images, data.split(others[0]), carved=False)

    judged = _share_of_each_class(images, _JUDGED_SHARE, np.zeros(len(images), np.bool_))
    keeps_some = is_scorable and not others
    scored = _share_of_each_class(images, _SCORED_SHARE * keeps_some, judged)
    if not judged.any() or (keeps_some and not scored.any()):
        raise BadInput(f"{data.source} has too few images in each class to hold some out. Add more.")
    training = ~(judged | scored)
    events.note(
        f"{data.source} has no validation split, so one is carved with a fixed seed: {training.sum():,} "
        f"images train, {judged.sum():,} pick the best epoch"
        + (f" and {scored.sum():,} are kept for scoring." if keeps_some else ".")
    )
    return TrainingSplits(
        images.take(np.flatnonzero(training)), images.take(np.flatnonzero(judged)), carved=True
    )


def _share_of_each_class(images: Dataset, share: float, taken: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A seeded pick among those not `taken`. Even a rare class gives one, but none gives its last."""
    assert images.targets is not None
    order = images.stratified_order()
    free = order[~taken[order]]
    counts = np.bincount(images.targets)
    wanted = np.maximum(np.round(counts * share), share > 0)
    wanted = np.minimum(wanted, np.bincount(images.targets[free], minlength=len(counts)) - 1)
    picked = np.zeros_like(taken)
    picked[free] = ranks_within_class(images.targets[free]) < wanted[images.targets[free]]
    return picked


def for_scoring(bundle: Bundle, data: DatasetSplits, split: str | None = None) -> Dataset:
    """The held-out split, or what training left over of a folder that had to serve every role."""
    images = data.split(split) if split else data.first_of("test", "val")
    training = bundle.manifest.files.get(TRAINING)
    if training and training.made_from.settings["carved"] and len(data.readers) == 1 and not split:
        left_over = images.without(recorded(bundle, TRAINING, VALIDATION)) or images
        return left_over.without(recorded(bundle, INHERITED)) or left_over
    return images


def for_int8(bundle: Bundle, data: DatasetSplits, scored: Dataset | None) -> CalibrationSplits:
    """Images that calibrate int8, and others that judge it. None is scored, unless no others exist."""
    if data.source == FAKE:
        raise BadInput(
            "int8 ranges taken from fake images do not hold on real ones. Name real --calibration."
        )
    candidates, taken = (
        data.first_of("train", "val").sample(_CANDIDATES),
        set(scored.digests if scored else ()),
    )
    pool = candidates.without(taken)
    if carved := not pool:
        if scored and candidates.describe() != scored.describe():
            events.warn(f"All the images of {candidates.describe()} are among the scored ones too.")
        pool = candidates.sample(min(CALIBRATION_IMAGES + INT8_JUDGES, max(1, len(candidates) // 5)))
    elif scored and (shared := len(candidates) - len(pool)) and candidates.describe() != scored.describe():
        events.warn(
            f"{shared:,} image(s) of {candidates.describe()} are among the scored ones too, so they do not "
            "calibrate int8."
        )
    # A model is too sure of the images that trained it for them to show what rounding costs.
    if pool.split == "train" and "val" in data.readers:
        unseen = data.split("val").sample(_CANDIDATES).without(taken | set(pool.digests))
    else:
        unseen = pool.without(set(pool.digests) - recorded(bundle, VALIDATION))
    others = pool.without(set(unseen.digests))
    if len(unseen) >= _FEWEST_UNSEEN_JUDGES and others:
        calibration, validation = others.sample(CALIBRATION_IMAGES), unseen
    else:
        calibration = pool.sample(min(CALIBRATION_IMAGES, math.ceil(_CALIBRATING_SHARE * len(pool))))
        validation = pool.without(set(calibration.digests)) or calibration
    return CalibrationSplits(
        calibration, validation.take(validation.stratified_order()[:INT8_JUDGES]), carved
    )


def find_again(bundle: Bundle, role: str, data: DatasetSplits) -> Dataset | None:
    """The very images that had this role, if `data` still has them all."""
    wanted = bundle.verified(role).read_text().split()
    split = data.first_of(bundle.manifest.files[role].made_from.settings["split"])
    for pool in (split.sample(_CANDIDATES), split):
        places = {digest: index for index, digest in enumerate(pool.digests)}
        if places.keys() >= set(wanted):
            return pool.take(np.array([places[digest] for digest in wanted]))
    return None
