"""The Pillow feed: the very pixels of torchvision's and timm's transforms, with no torch."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from PIL import Image

from pipeline import augment
from pipeline.augment import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP, Draws
from pipeline.data.dataset import Indices
from pipeline.errors import BadInput
from pipeline.feeds.base import Batch, Feed, Group
from pipeline.images import read_image
from pipeline.preprocess import Pixels, Preprocess

_BATCHES_AHEAD = 2
_MAX_WASTE = 16


def fit(picture: Image.Image, preprocess: Preprocess) -> Pixels:
    """Resize a picture, and crop or pad it to the model's size."""
    height, width = preprocess.size
    rows, columns = preprocess.axes(picture.height, picture.width)
    resample = _filter(preprocess)
    if not preprocess.may_pad and rows.resized * columns.resized > _MAX_WASTE * height * width:
        # A sliver would swell to gigabytes before its crop, so resize only the window.
        across, down = picture.width / columns.resized, picture.height / rows.resized
        left, top = columns.start * across, rows.start * down
        right, bottom = min(left + width * across, picture.width), min(top + height * down, picture.height)
        return np.asarray(picture.resize((width, height), resample, (left, top, right, bottom)))
    window = Image.new("RGB", (width, height), preprocess.pad_colour)
    window.paste(picture.resize((columns.resized, rows.resized), resample), (-columns.start, -rows.start))
    return np.asarray(window)


def augmented(picture: Image.Image, preprocess: Preprocess, drawn: Draws) -> Pixels:
    """`fit`, under one image's row of the draws."""
    height, width = preprocess.size
    if RESIZED_CROP in drawn:
        top, left, tall, wide = augment.window(picture.height, picture.width, drawn[RESIZED_CROP].tolist())
        box = left, top, min(left + wide, picture.width), min(top + tall, picture.height)
        pixels = np.asarray(picture.resize((width, height), _filter(preprocess), box))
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


def _filter(preprocess: Preprocess) -> Image.Resampling:
    return Image.Resampling[preprocess.interpolation.upper()]


class PillowFeed(Feed):
    """Decodes in threads, which suffice because Pillow releases the GIL while it works."""

    def _batches(self, groups: list[Group]) -> Iterator[Batch]:
        for indices, pictures, unreadable in self._pictures(groups):
            yield Batch(self.preprocess.normalise(pictures), indices, unreadable)

    def _pictures(self, groups: list[Group]) -> Iterator[tuple[Indices, Pixels, dict[int, str]]]:
        pool = ThreadPoolExecutor(self.workers)
        pending: deque[tuple[Indices, list[Future[Pixels]]]] = deque()
        ahead = max(_BATCHES_AHEAD, 2 * self.workers // self.batch_size)
        try:
            for indices, draws in groups:
                jobs = [(index, augment.select(draws, place)) for place, index in enumerate(indices)]
                pending.append((indices, [pool.submit(self._picture, *job) for job in jobs]))
                if len(pending) > ahead:
                    yield self._gather(*pending.popleft())
            while pending:
                yield self._gather(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _picture(self, index: int, drawn: Draws) -> Pixels:
        image = self.dataset.images[index]
        picture = read_image(image) if isinstance(image, str) else Image.fromarray(image)
        return augmented(picture, self.preprocess, drawn)

    def _gather(
        self, indices: Indices, futures: list[Future[Pixels]]
    ) -> tuple[Indices, Pixels, dict[int, str]]:
        pictures = np.zeros((len(indices), *self.preprocess.size, 3), np.uint8)
        unreadable = {}
        for place, future in enumerate(futures):
            try:
                pictures[place] = future.result()
            except BadInput as error:
                unreadable[int(indices[place])] = str(error)
        return indices, pictures, unreadable
