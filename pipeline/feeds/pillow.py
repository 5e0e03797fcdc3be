"""The Pillow feed: the very pixels of torchvision's and timm's transforms, with no torch."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.dataset import Indices
from pipeline.feeds.base import Batch, Feed, Group, is_fitted
from pipeline.feeds.buffers import Buffers
from pipeline.images import augmentation
from pipeline.images.augmentation import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP, AugmentParams
from pipeline.images.preprocessing import UINT8, Floats, Pixels, Preprocess
from pipeline.images.reading import UnreadableImage, read_image

_BATCHES_AHEAD = 2
_MAX_WASTE = 16


def fit(picture: Image.Image, preprocess: Preprocess) -> Pixels:
    """Resize a picture, and crop or pad it to the model's size."""
    height, width = preprocess.size
    rows, columns = preprocess.axes(picture.height, picture.width)
    resample = filter_of(preprocess)
    if not preprocess.may_pad and rows.resized * columns.resized > _MAX_WASTE * height * width:
        # A sliver would swell to gigabytes before its crop, so resize only the window.
        return np.asarray(picture.resize((width, height), resample, source_window(picture, preprocess)))
    window = Image.new("RGB", (width, height), preprocess.pad_colour)
    window.paste(picture.resize((columns.resized, rows.resized), resample), (-columns.start, -rows.start))
    return np.asarray(window)


def source_window(picture: Image.Image, preprocess: Preprocess) -> tuple[float, float, float, float]:
    """The left, top, right and bottom of what a crop keeps, in the picture's own pixels."""
    height, width = preprocess.size
    rows, columns = preprocess.axes(picture.height, picture.width)
    across, down = picture.width / columns.resized, picture.height / rows.resized
    left, top = columns.start * across, rows.start * down
    return left, top, min(left + width * across, picture.width), min(top + height * down, picture.height)


def augmented(picture: Image.Image, preprocess: Preprocess, drawn: AugmentParams) -> Pixels:
    """`fit`, under one image's row of the draws."""
    height, width = preprocess.size
    if RESIZED_CROP in drawn:
        top, left, tall, wide = augmentation.window(
            picture.height, picture.width, drawn[RESIZED_CROP].tolist()
        )
        box = left, top, min(left + wide, picture.width), min(top + tall, picture.height)
        pixels = np.asarray(picture.resize((width, height), filter_of(preprocess), box))
    else:
        pixels = fit(picture, preprocess)
    if PAD_CROP in drawn:
        top, left = drawn[PAD_CROP].tolist()
        window = Image.new("RGB", (width, height), preprocess.pad_colour)
        window.paste(Image.fromarray(pixels), (-left, -top))
        pixels = np.asarray(window)
    if CUTOUT in drawn:
        top, left, tall, wide = drawn[CUTOUT]
        pixels = pixels.copy()
        pixels[top : top + tall, left : left + wide] = preprocess.pad_colour
    return pixels[:, ::-1] if drawn.get(MIRROR) else pixels


def filter_of(preprocess: Preprocess) -> Image.Resampling:
    return Image.Resampling[preprocess.interpolation.upper()]


class PillowFeed(Feed):
    """Decodes in threads, which suffice because Pillow releases the GIL while it works."""

    def _batches(self, groups: list[Group]) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(self.workers)
        pending: deque[tuple[Floats | Pixels, Indices, list[Future[dict[int, UnreadableImage]]]]] = deque()
        ahead = max(_BATCHES_AHEAD, 2 * self.workers // self.batch_size)
        shape = self.preprocess.batch_shape(max((len(g.indices) for g in groups), default=0), self.input_type)
        buffers = Buffers(shape, self.input_type)

        def finished() -> Batch:
            images, indices, futures = pending.popleft()
            return Batch(images, indices, dict(each for part in futures for each in part.result().items()))

        try:
            for indices, draws in groups:
                images, step = buffers.take(len(indices)), -(-len(indices) // self.workers)
                parts = (slice(at, at + step) for at in range(0, len(indices), step))
                jobs = [
                    pool.submit(self._fill, images[p], indices[p], augmentation.select(draws, p))
                    for p in parts
                ]
                pending.append((images, indices, jobs))
                if len(pending) > ahead:
                    yield finished()
            while pending:
                yield finished()
        finally:
            pool.shutdown(cancel_futures=True)

    def _fill(
        self, images: NDArray[Any], indices: Indices, draws: AugmentParams
    ) -> dict[int, UnreadableImage]:
        """Returns why each image that was left blank could not be read."""
        pictures = (
            images if self.input_type == UINT8 else np.empty((len(indices), *images.shape[2:], 3), np.uint8)
        )
        unreadable = {}
        if is_fitted(self.dataset, self.preprocess) and not draws:
            pictures[:] = np.asarray(self.dataset.images)[indices]
        else:
            for place, index in enumerate(indices.tolist()):
                image = self.dataset.images[index]
                try:
                    picture = read_image(image) if isinstance(image, str) else Image.fromarray(image)
                    pictures[place] = self._fit(picture, augmentation.select(draws, place))
                except UnreadableImage as error:
                    pictures[place], unreadable[index] = 0, error
        if pictures is not images:
            self.preprocess.normalize(pictures, out=images)
        return unreadable

    def _fit(self, picture: Image.Image, drawn: AugmentParams) -> Pixels:
        return augmented(picture, self.preprocess, drawn)
