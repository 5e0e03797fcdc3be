"""Draws the random parameters of augmentation. The feeds only apply them, so every feed trains alike."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESIZED_CROP = "resized-crop"
PAD_CROP = "pad-crop"
CUTOUT = "cutout"
MIRROR = "mirror"
KINDS = (RESIZED_CROP, PAD_CROP, CUTOUT, MIRROR)
"""Those that a feed applies, in their order."""
RANDAUGMENT = "randaugment"
MIXUP = "mixup"
CUTMIX = "cutmix"
MIXING_KINDS = (MIXUP, CUTMIX)
BATCH_KINDS = (RANDAUGMENT, *MIXING_KINDS)
"""Those that the training step applies to a feed's batches. They have no parameters here."""
NONE = "none"
CHOICES = (*KINDS, *BATCH_KINDS, NONE)

AugmentParams = dict[str, NDArray[Any]]
"""For each kind of augmentation, an array with a row for each image.

resized-crop  the fraction of the area, the aspect ratio, and the vertical and horizontal offsets from 0 to 1
pad-crop      the row and column at which the window starts, which may be negative
cutout        the top, left, height and width of the hole
mirror        1 for a horizontal flip, or else 0
"""

# From Szegedy et al., "Going Deeper with Convolutions".
_AREA_RANGE = (0.08, 1.0)
_MAX_ASPECT = 4 / 3


def padding(size: tuple[int, int]) -> tuple[int, int]:
    """Return the vertical and horizontal padding of pad-crop: 4 pixels in 32, as in He et al."""
    return size[0] // 8, size[1] // 8


def draw(
    kinds: tuple[str, ...], count: int, size: tuple[int, int], rng: np.random.Generator
) -> AugmentParams:
    """Draw the parameters for `count` images, for a model whose input has this height and width."""
    params: AugmentParams = {}
    if RESIZED_CROP in kinds:
        log_aspects = rng.uniform(-math.log(_MAX_ASPECT), math.log(_MAX_ASPECT), count)
        aspects = np.exp(log_aspects) * size[1] / size[0]
        areas = rng.uniform(*_AREA_RANGE, count)
        tops = rng.random(count)
        lefts = rng.random(count)
        params[RESIZED_CROP] = np.stack([areas, aspects, tops, lefts], axis=1).astype(np.float32)
    if PAD_CROP in kinds:
        max_shift = np.array(padding(size))
        params[PAD_CROP] = rng.integers(-max_shift, max_shift + 1, (count, 2), np.int32)
    if CUTOUT in kinds:  # DeVries and Taylor's hole of half the side, which may hang over the edge
        sides = np.array(size)
        unclipped_start = rng.integers(0, sides, (count, 2)) - sides // 4
        start = unclipped_start.clip(0)
        end = (unclipped_start + sides // 2).clip(max=sides)
        params[CUTOUT] = np.hstack([start, end - start]).astype(np.int32)
    if MIRROR in kinds:
        params[MIRROR] = rng.integers(0, 2, count, np.int32)
    return params


def select(params: AugmentParams, index: Any) -> AugmentParams:
    """Index the rows of every kind alike."""
    return {kind: rows[index] for kind, rows in params.items()}


def crop_box(
    height: Any, width: Any, params: Any, minimum: Callable[[Any, Any], Any] = min
) -> tuple[Any, Any, Any, Any]:
    """Return the top, left, height and width of a resized crop. One that would not fit keeps its area.

    It has no branches, so that numbers, tensors and the nodes of a DALI graph can all run it.
    """
    area = params[0] * height * width
    crop_height = minimum(area / minimum((area * params[1]) ** 0.5, width), height)
    crop_width = minimum(area / crop_height, width)
    top = (height - crop_height) * params[2]
    left = (width - crop_width) * params[3]
    return top, left, crop_height, crop_width


def in_order(kinds: Iterable[str]) -> tuple[str, ...]:
    """Return the kinds in a fixed order, so that two spellings of one setting compare equal."""
    unique = set(kinds)
    return () if unique == {NONE} else tuple(sorted(unique, reverse=True))
