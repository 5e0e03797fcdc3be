"""Reduced copies of large photos, so that a set too big for memory is not decoded in full in every epoch."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from pipeline import events, files
from pipeline.data.dataset import Dataset, Indices, content_digest
from pipeline.feeds.base import map_in_threads, oversampled_side
from pipeline.feeds.tensors import TensorFeed
from pipeline.images.augmentation import AugmentParams, select
from pipeline.images.preprocessing import Preprocess, ValueRange, format_range
from pipeline.images.reading import UnreadableImage, read_image, stored_size

_SAMPLE_IMAGES = 64
_MIN_REDUCTION = 1.5  # of the shorter side, for a copy to be worth making
_PHOTOS = "photos"
_COPY_NAME = re.compile(r"[0-9a-f]{16}\.jpg")
_MAX_TRIES = 5  # a deletion that is still going on may take a new copy too


class RecoveringLoader:
    """A loader that outlives the deletion of its reduced copies: it makes them again, and carries on."""

    def __init__(self, open_loader: Callable[[], TensorFeed]) -> None:
        """`open_loader` calls `shrink`, and opens a loader on its result."""
        self._open_loader = open_loader
        self._loader = open_loader()

    def tensors(self, order: Indices, augment: AugmentParams | None = None) -> Iterator[Tensor]:
        done = 0
        failures = 0
        while True:
            rest = slice(done, None)
            try:
                for batch in self._loader.tensors(order[rest], select(augment or {}, rest)):
                    done += len(batch)
                    failures = 0
                    yield batch
                return
            except UnreadableImage as error:
                failures += 1
                copy = Path(error.name)
                if failures == _MAX_TRIES or not _is_copy(copy):
                    raise
                events.warn("A reduced photo in the cache is gone or damaged, so the copies are made again.")
                copy.unlink(missing_ok=True)
                self._loader = self._open_loader()


def _is_copy(path: Path) -> bool:
    return path.is_relative_to(files.cache_folder(_PHOTOS)) and bool(_COPY_NAME.fullmatch(path.name))


def shrink(dataset: Dataset, preprocess: Preprocess, workers: int, start: float = 0) -> Dataset:
    """Return the data set with each large photo replaced by a cached copy at twice the model's size.

    `start` is the fraction of the way through at which to begin. Each rank passes its own, and so finds most
    of the copies already made.
    """
    paths = dataset.paths
    if paths is None:
        return dataset
    side = oversampled_side(preprocess)
    sampled_areas = [math.prod(stored_size(path)) for path in dataset.sample(_SAMPLE_IMAGES).paths or ()]
    if np.mean(sampled_areas) < 2 * (_MIN_REDUCTION * side) ** 2:
        return dataset
    value_range = preprocess.value_range
    folder = files.cache_folder(_PHOTOS, f"{side}_{format_range(value_range)}" if value_range else str(side))
    new_paths = list(paths)

    def reduce(index: int) -> None:
        if min(stored_size(paths[index])) >= _MIN_REDUCTION * side:
            new_paths[index] = str(_reduced_copy(paths[index], side, value_range, folder))

    events.note(f"The photos are large, so training reads reduced copies. They are kept in {folder}.")
    order = np.roll(np.arange(len(paths)), -int(start * len(paths)))
    map_in_threads(reduce, order.tolist(), workers, "Reducing photos")
    return replace(dataset, images=new_paths)


def _reduced_copy(path: str, side: int, value_range: ValueRange | None, folder: Path) -> Path:
    """Return the photo's copy with this shorter side, and first make it if it is missing."""
    digest = content_digest(path)
    copy = folder / digest[:2] / f"{digest}.jpg"
    if not copy.exists():
        image = read_image(path, side, value_range)
        width, height = (round(length * side / min(image.size)) for length in image.size)
        reduced = image.resize((width, height), Image.Resampling.LANCZOS)
        # If the cache is deleted just now, the loader finds the copy missing, and asks for it again.
        with suppress(FileNotFoundError), files.temporary_beside(copy) as temporary:
            reduced.save(temporary, quality=95, subsampling=0)
            files.atomic_rename(temporary, copy)
    return copy
