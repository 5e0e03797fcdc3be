"""Augmentation as numbers. They are drawn here and applied by a feed, so that every feed trains alike."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESIZED_CROP, PAD_CROP, CUTOUT, MIRROR = "resized-crop", "pad-crop", "cutout", "mirror"
KINDS = (RESIZED_CROP, PAD_CROP, CUTOUT, MIRROR)
"""In the order in which they apply."""
NONE = "none"

AugmentParams = dict[str, NDArray[Any]]
"""For each kind, a row for each image.

resized-crop  the share of the area, the aspect ratio, and the place down and across, from 0 to 1
pad-crop      the row and column at which the window starts, which may be negative
cutout        the top, left, height and width of the hole
mirror        0 or 1
"""

_AREAS, _WIDEST = (0.08, 1.0), 4 / 3  # Szegedy et al., "Going Deeper with Convolutions"


def padding(size: tuple[int, int]) -> tuple[int, int]:
    """He et al.'s four pixels in 32."""
    return size[0] // 8, size[1] // 8


def draw(
    kinds: tuple[str, ...], count: int, size: tuple[int, int], random: np.random.Generator
) -> AugmentParams:
    draws: AugmentParams = {}
    sides = np.array(size)
    if RESIZED_CROP in kinds:
        aspects = np.exp(random.uniform(-math.log(_WIDEST), math.log(_WIDEST), count)) * size[1] / size[0]
        columns = random.uniform(*_AREAS, count), aspects, random.random(count), random.random(count)
        draws[RESIZED_CROP] = np.stack(columns, axis=1).astype(np.float32)
    if PAD_CROP in kinds:
        most = np.array(padding(size))
        draws[PAD_CROP] = random.integers(-most, most + 1, (count, 2), np.int32)
    if CUTOUT in kinds:  # DeVries and Taylor's hole of half the side, which may hang over the edge
        start = random.integers(0, sides, (count, 2)) - sides // 4
        first, end = start.clip(0), (start + sides // 2).clip(max=sides)
        draws[CUTOUT] = np.hstack([first, end - first]).astype(np.int32)
    if MIRROR in kinds:
        draws[MIRROR] = random.integers(0, 2, count, np.int32)
    return draws


def select(draws: AugmentParams, places: Any) -> AugmentParams:
    return {kind: rows[places] for kind, rows in draws.items()}


def window(
    height: Any, width: Any, drawn: Any, smaller: Callable[[Any, Any], Any] = min
) -> tuple[Any, Any, Any, Any]:
    """The top, left, height and width of a resized crop. One that would not fit keeps its area.

    Branch-free, so that numbers, tensors and the nodes of a DALI graph can run the very same lines.
    """
    area = drawn[0] * height * width
    tall = smaller(area / smaller((area * drawn[1]) ** 0.5, width), height)
    wide = smaller(area / tall, width)
    return (height - tall) * drawn[2], (width - wide) * drawn[3], tall, wide


def in_order(kinds: Iterable[str]) -> tuple[str, ...]:
    """So that two spellings of one setting compare equal."""
    named = set(kinds)
    return () if named == {NONE} else tuple(sorted(named, reverse=True))
