"""The memory feed for training: keeps the images on the model's device, and augments whole batches."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import psutil
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import BadInput
from pipeline.feeds.base import in_threads, is_fitted
from pipeline.feeds.pillow import fit
from pipeline.images import augmentation
from pipeline.images.augmentation import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP, AugmentParams
from pipeline.images.preprocessing import Pixels, Preprocess
from pipeline.images.reading import read_image

_FAULTS_NAMED = 5
_DETAIL_FOR_CROPS = 1.25  # a resized crop zooms in, so its pictures are held larger than the model's input


def bytes_to_hold(dataset: Dataset, preprocess: Preprocess, kinds: tuple[str, ...] = ()) -> int:
    size = _held_as(dataset, preprocess, kinds).size
    return len(dataset) * 3 * math.prod(np.add(size, np.multiply(_border(size, kinds), 2)).tolist())


def room(device: torch.device, ranks_here: int = 1) -> int:
    """How many bytes may be held. The images are gathered on the host, and a GPU must keep room to train."""
    host = int(psutil.virtual_memory().available) // (2 * ranks_here)
    return min(host, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else host


class DeviceCachedLoader:
    def __init__(
        self,
        dataset: Dataset,
        preprocess: Preprocess,
        batch_size: int,
        device: torch.device,
        workers: int,
        kinds: tuple[str, ...] = (),
    ) -> None:
        self._preprocess, self._batch_size, self._device = preprocess, batch_size, device
        held_as = _held_as(dataset, preprocess, kinds)
        self._border = _border(held_as.size, kinds)
        pictures, sizes = _hold(dataset, held_as, self._border, workers, exact=not kinds)
        self._pictures, self._source_sizes = (torch.from_numpy(x).to(device) for x in (pictures, sizes))
        self._pad_colour = torch.tensor(preprocess.pad_colour, dtype=torch.uint8, device=device)
        self._rows, self._columns = (torch.arange(side, device=device) for side in preprocess.size)
        # As long as a whole row of pixels, since arithmetic over an axis of three is not vectorised.
        self._mean, self._std = (
            torch.from_numpy(values).to(device).repeat(preprocess.size[1])
            for values in preprocess.in_grey_levels()
        )

    def tensors(self, order: Indices, draws: AugmentParams | None = None) -> Iterator[Tensor]:
        # The whole pass goes over at once, so that no batch waits for a copy to the device.
        indices = torch.from_numpy(order).to(self._device)
        drawn = {kind: torch.from_numpy(rows).to(self._device) for kind, rows in (draws or {}).items()}
        for start in range(0, len(order), self._batch_size):
            part = slice(start, start + self._batch_size)
            yield self._batch(indices[part], {kind: rows[part] for kind, rows in drawn.items()})

    def _batch(self, indices: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        if RESIZED_CROP in drawn:
            pictures = self._resized_crops(indices, drawn[RESIZED_CROP])
        elif PAD_CROP in drawn:
            pictures = self._windows(indices, drawn[PAD_CROP])
        else:
            pictures = self._pictures.index_select(0, indices)
        if CUTOUT in drawn:
            top, left, height, width = drawn[CUTOUT].T[..., None]
            rows = (self._rows >= top) & (self._rows < top + height)
            columns = (self._columns >= left) & (self._columns < left + width)
            hole = rows[:, :, None, None] & columns[:, None, :, None]
            pictures = torch.where(hole, self._pad_colour, pictures)
        if MIRROR in drawn:
            pictures = self._mirrored(pictures, drawn[MIRROR])
        if self._preprocess.channel_order == "bgr":
            pictures = pictures.flip(3)
        images = pictures.flatten(2).float().sub_(self._mean).div_(self._std)
        return images.view(pictures.shape).permute(0, 3, 1, 2)

    def _windows(self, indices: Tensor, starts: Tensor) -> Tensor:
        """Each row of a window is a run of bytes in the padded set, so one gather cuts them all."""
        (height, width), (_, padded_height, padded_width, _) = self._preprocess.size, self._pictures.shape
        rows = (indices * padded_height + starts[:, 0] + self._border[0])[:, None] + self._rows
        firsts = rows * padded_width + (starts[:, 1] + self._border[1])[:, None]
        runs = self._pictures.view(-1).unfold(0, width * 3, 3)
        return runs.index_select(0, firsts.flatten()).view(-1, height, width, 3)

    def _mirrored(self, pictures: Tensor, flags: Tensor) -> Tensor:
        both = torch.cat([pictures, pictures.flip(2)])
        return both.index_select(0, torch.arange(len(flags), device=self._device) + flags * len(flags))

    def _resized_crops(self, indices: Tensor, drawn: Tensor) -> Tensor:
        height, width = self._source_sizes[indices].T
        top, left, tall, wide = augmentation.window(height, width, drawn.T, smaller=torch.minimum)
        zero = torch.zeros_like(top)
        across = wide / width, zero, (2 * left + wide) / width - 1
        down = zero, tall / height, (2 * top + tall) / height - 1
        theta = torch.stack([*across, *down], dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(theta, [len(indices), *self._preprocess.shape], align_corners=False)
        whole = self._pictures.index_select(0, indices).permute(0, 3, 1, 2).float()
        mode = "nearest" if self._preprocess.interpolation == "nearest" else "bilinear"
        crops = functional.grid_sample(whole, grid, mode, padding_mode="border", align_corners=False)
        return crops.permute(0, 2, 3, 1).contiguous()


def _held_as(dataset: Dataset, preprocess: Preprocess, kinds: tuple[str, ...]) -> Preprocess:
    """The model's input; or for resized crops the whole frame, squashed."""
    if RESIZED_CROP not in kinds:
        return preprocess
    limits = (math.inf, math.inf) if isinstance(dataset.images, list) else dataset.images.shape[1:3]
    height, width = (
        int(min(side * _DETAIL_FOR_CROPS, limit)) for side, limit in zip(preprocess.size, limits, strict=True)
    )
    return replace(preprocess, size=(height, width), resize="squash", crop_fraction=1)


def _border(size: tuple[int, int], kinds: tuple[str, ...]) -> tuple[int, int]:
    return augmentation.padding(size) if PAD_CROP in kinds else (0, 0)


def _hold(
    dataset: Dataset, held_as: Preprocess, border: tuple[int, int], workers: int, *, exact: bool
) -> tuple[Pixels, np.ndarray]:
    """Every picture inside a border of the mean colour, and the height and width that each came with."""
    (height, width), (above, beside) = held_as.size, border
    held = np.empty((len(dataset), height + 2 * above, width + 2 * beside, 3), np.uint8)
    held[:] = np.tile(np.array(held_as.pad_colour, np.uint8), (held.shape[2], 1))
    inside = held[:, above : above + height, beside : beside + width]
    sizes = np.full((len(dataset), 2), held_as.size, np.float32)
    if is_fitted(dataset, held_as):
        inside[:] = dataset.images
        return held, sizes
    enough = None if exact else 2 * math.ceil(max(held_as.size) / held_as.crop_fraction)

    def decode(index: int) -> BadInput | None:
        image = dataset.images[index]
        try:
            picture = read_image(image, enough) if isinstance(image, str) else Image.fromarray(image)
        except BadInput as error:
            return error
        inside[index], sizes[index] = fit(picture, held_as), (picture.height, picture.width)
        return None

    faults = list(filter(None, in_threads(decode, range(len(dataset)), workers, "Decoding images")))
    if faults:
        more = f" So it is with {len(faults) - _FAULTS_NAMED:,} more." if len(faults) > _FAULTS_NAMED else ""
        raise BadInput(" ".join(map(str, faults[:_FAULTS_NAMED])) + more)
    return held, sizes
