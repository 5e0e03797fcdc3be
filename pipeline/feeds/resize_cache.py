"""Reduced copies of large photos, so that a set too big for memory is not decoded in full in every epoch."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from pipeline import events, files
from pipeline.data.dataset import Dataset, content_digest
from pipeline.feeds.base import in_threads
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import read_image, stored_size

_SAMPLE = 64
_WORTHWHILE = 1.5


def shrink(dataset: Dataset, preprocess: Preprocess, workers: int, start: float = 0) -> Dataset:
    """The same images, with each large one replaced by a copy in the cache at twice the model's size.

    Each rank starts at another share of the way through, and then finds most copies made.
    """
    paths, side = dataset.images, 2 * math.ceil(max(preprocess.size) / preprocess.crop_fraction)
    if not isinstance(paths, list):
        return dataset
    sampled = [math.prod(stored_size(str(path))) for path in dataset.sample(_SAMPLE).images]
    if np.mean(sampled) < 2 * (_WORTHWHILE * side) ** 2:
        return dataset
    folder, copies = files.cache_folder("photos", str(side)), list(paths)

    def reduce(index: int) -> None:
        if min(stored_size(paths[index])) < _WORTHWHILE * side:
            return
        digest = content_digest(paths[index])
        copies[index] = str(copy := folder / digest[:2] / f"{digest}.jpg")
        if not copy.exists():
            picture = read_image(paths[index], side)
            width, height = (round(length * side / min(picture.size)) for length in picture.size)
            with files.temporary_beside(copy) as temporary:
                reduced = picture.resize((width, height), Image.Resampling.LANCZOS)
                reduced.save(temporary, quality=95, subsampling=0)
                files.atomic_rename(temporary, copy)

    events.note(f"The photos are large, so training reads reduced copies. They are kept in {folder}.")
    order = np.roll(np.arange(len(paths)), -int(start * len(paths)))
    in_threads(reduce, order.tolist(), workers, "Reducing photos")
    return replace(dataset, images=copies)
