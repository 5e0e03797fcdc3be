"""Reduced copies of large photos, so that a set too big for memory is not decoded in full in every epoch."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline import events, files
from pipeline.data.dataset import Dataset, content_digest
from pipeline.feeds.base import map_in_threads, oversampled_side
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import read_image, stored_size

_SAMPLE_IMAGES = 64
_MIN_REDUCTION = 1.5  # of the shorter side, for a copy to be worth making


def shrink(dataset: Dataset, preprocess: Preprocess, workers: int, start: float = 0) -> Dataset:
    """Return the data set with each large photo replaced by a cached copy at twice the model's size.

    `start` is the fraction of the way through at which to begin. Each rank passes its own, and so finds most
    of the copies already made.
    """
    paths = dataset.paths
    if paths is None:
        return dataset
    side = oversampled_side(preprocess)
    sampled_areas = [math.prod(stored_size(str(path))) for path in dataset.sample(_SAMPLE_IMAGES).images]
    if np.mean(sampled_areas) < 2 * (_MIN_REDUCTION * side) ** 2:
        return dataset
    folder = files.cache_folder("photos", str(side))
    new_paths = list(paths)

    def reduce(index: int) -> None:
        if min(stored_size(paths[index])) >= _MIN_REDUCTION * side:
            new_paths[index] = str(_reduced_copy(paths[index], side, folder))

    events.note(f"The photos are large, so training reads reduced copies. They are kept in {folder}.")
    order = np.roll(np.arange(len(paths)), -int(start * len(paths)))
    map_in_threads(reduce, order.tolist(), workers, "Reducing photos")
    return replace(dataset, images=new_paths)


def _reduced_copy(path: str, side: int, folder: Path) -> Path:
    """Return the photo's copy with this shorter side, and first make it if it is missing."""
    digest = content_digest(path)
    copy = folder / digest[:2] / f"{digest}.jpg"
    if not copy.exists():
        image = read_image(path, side)
        width, height = (round(length * side / min(image.size)) for length in image.size)
        reduced = image.resize((width, height), Image.Resampling.LANCZOS)
        with files.temporary_beside(copy) as temporary:
            reduced.save(temporary, quality=95, subsampling=0)
            files.atomic_rename(temporary, copy)
    return copy
