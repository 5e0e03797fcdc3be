"""The memory feed for training: keeps the images on the model's device, and augments whole batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import BadInput
from pipeline.feeds.base import is_fitted, map_in_threads, oversampled_side
from pipeline.feeds.pillow import fit
from pipeline.images import augmentation
from pipeline.images.augmentation import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP, AugmentParams
from pipeline.images.preprocessing import Pixels, Preprocess
from pipeline.system import environment

_MAX_ERRORS_SHOWN = 5
_DETAIL_FOR_CROPS = 1.25  # a resized crop zooms in, so the images are cached larger than the model's input


def cache_bytes(dataset: Dataset, preprocess: Preprocess, kinds: tuple[str, ...] = ()) -> int:
    """Return the size of the cache for this data set and these kinds of augmentation."""
    height, width = _cache_preprocess(dataset, preprocess, kinds).size
    pad_y, pad_x = _border((height, width), kinds)
    return len(dataset) * 3 * (height + 2 * pad_y) * (width + 2 * pad_x)


def available_bytes(device: torch.device, local_world_size: int = 1) -> int:
    """Return how many bytes may be cached. The cache is built on the host, and a GPU needs room to train."""
    host = environment.available_memory() // (2 * local_world_size)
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
        self._preprocess = preprocess
        self._batch_size = batch_size
        self._device = device
        cache_preprocess = _cache_preprocess(dataset, preprocess, kinds)
        self._border = _border(cache_preprocess.size, kinds)
        pixels, source_sizes = _decode_all(dataset, cache_preprocess, self._border, workers, exact=not kinds)
        self._pixels = torch.from_numpy(pixels).to(device)
        self._source_sizes = torch.from_numpy(source_sizes).to(device)
        self._pad_color = torch.tensor(preprocess.pad_color, dtype=torch.uint8, device=device)
        height, width = preprocess.size
        self._rows = torch.arange(height, device=device)
        self._columns = torch.arange(width, device=device)
        # Repeated for a whole row of pixels, since arithmetic over an axis of three is not vectorised.
        mean, std = preprocess.mean_std_255()
        self._mean = torch.from_numpy(mean).to(device).repeat(width)
        self._std = torch.from_numpy(std).to(device).repeat(width)

    def tensors(self, order: Indices, augment: AugmentParams | None = None) -> Iterator[Tensor]:
        # The whole pass's indices and parameters are copied at once, so that no batch waits for a copy.
        indices = torch.from_numpy(order).to(self._device)
        params = {kind: torch.from_numpy(rows).to(self._device) for kind, rows in (augment or {}).items()}
        for start in range(0, len(order), self._batch_size):
            part = slice(start, start + self._batch_size)
            yield self._batch(indices[part], {kind: rows[part] for kind, rows in params.items()})

    def _batch(self, indices: Tensor, params: dict[str, Tensor]) -> Tensor:
        if RESIZED_CROP in params:
            pixels = self._resized_crops(indices, params[RESIZED_CROP])
        elif PAD_CROP in params:
            pixels = self._pad_crops(indices, params[PAD_CROP])
        else:
            pixels = self._pixels.index_select(0, indices)
        if CUTOUT in params:
            top, left, height, width = params[CUTOUT].T[..., None]
            rows = (self._rows >= top) & (self._rows < top + height)
            columns = (self._columns >= left) & (self._columns < left + width)
            hole = rows[:, :, None, None] & columns[:, None, :, None]
            pixels = torch.where(hole, self._pad_color, pixels)
        if MIRROR in params:
            pixels = self._flipped(pixels, params[MIRROR])
        if self._preprocess.channel_order == "bgr":
            pixels = pixels.flip(3)
        images = pixels.flatten(2).float().sub_(self._mean).div_(self._std)
        return images.view(pixels.shape).permute(0, 3, 1, 2)

    def _pad_crops(self, indices: Tensor, starts: Tensor) -> Tensor:
        """Each row of a crop is one run of bytes in the padded cache, so one gather cuts them all."""
        height, width = self._preprocess.size
        _, padded_height, padded_width, _ = self._pixels.shape
        rows = (indices * padded_height + starts[:, 0] + self._border[0])[:, None] + self._rows
        run_starts = rows * padded_width + (starts[:, 1] + self._border[1])[:, None]
        runs = self._pixels.view(-1).unfold(0, width * 3, 3)
        return runs.index_select(0, run_starts.flatten()).view(-1, height, width, 3)

    def _flipped(self, pixels: Tensor, is_flipped: Tensor) -> Tensor:
        both = torch.cat([pixels, pixels.flip(2)])
        return both.index_select(
            0, torch.arange(len(is_flipped), device=self._device) + is_flipped * len(is_flipped)
        )

    def _resized_crops(self, indices: Tensor, params: Tensor) -> Tensor:
        height, width = self._source_sizes[indices].T
        top, left, crop_height, crop_width = augmentation.crop_box(
            height, width, params.T, minimum=torch.minimum
        )
        zero = torch.zeros_like(top)
        theta_x = crop_width / width, zero, (2 * left + crop_width) / width - 1
        theta_y = zero, crop_height / height, (2 * top + crop_height) / height - 1
        theta = torch.stack([*theta_x, *theta_y], dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(theta, [len(indices), *self._preprocess.shape], align_corners=False)
        uncropped = self._pixels.index_select(0, indices).permute(0, 3, 1, 2).float()
        mode = "nearest" if self._preprocess.interpolation == "nearest" else "bilinear"
        crops = functional.grid_sample(uncropped, grid, mode, padding_mode="border", align_corners=False)
        return crops.permute(0, 2, 3, 1).contiguous()


def _cache_preprocess(dataset: Dataset, preprocess: Preprocess, kinds: tuple[str, ...]) -> Preprocess:
    """Return how images are cached: as the model's input, or for resized crops, whole and squashed."""
    if RESIZED_CROP not in kinds:
        return preprocess
    height, width = (int(side * _DETAIL_FOR_CROPS) for side in preprocess.size)
    if dataset.paths is None:  # do not enlarge them
        _, source_height, source_width, _ = np.shape(dataset.images)
        height = min(height, source_height)
        width = min(width, source_width)
    return replace(preprocess, size=(height, width), resize="squash", crop_fraction=1)


def _border(size: tuple[int, int], kinds: tuple[str, ...]) -> tuple[int, int]:
    return augmentation.padding(size) if PAD_CROP in kinds else (0, 0)


def _decode_all(
    dataset: Dataset, preprocess: Preprocess, border: tuple[int, int], workers: int, *, exact: bool
) -> tuple[Pixels, np.ndarray]:
    """Return every image inside a border of the mean colour, and each image's original height and width.

    Unless `exact`, large JPEGs are decoded at a reduced scale, which is faster.
    """
    height, width = preprocess.size
    pad_y, pad_x = border
    padded = np.empty((len(dataset), height + 2 * pad_y, width + 2 * pad_x, 3), np.uint8)
    padded[:] = np.tile(np.array(preprocess.pad_color, np.uint8), (padded.shape[2], 1))
    interior = padded[:, pad_y : pad_y + height, pad_x : pad_x + width]
    source_sizes = np.full((len(dataset), 2), preprocess.size, np.float32)
    if is_fitted(dataset, preprocess):
        interior[:] = dataset.images
        return padded, source_sizes
    min_side = None if exact else oversampled_side(preprocess)

    def decode(index: int) -> BadInput | None:
        try:
            image = dataset.read(index, preprocess.value_range, min_side)
        except BadInput as error:
            return error
        interior[index] = fit(image, preprocess)
        source_sizes[index] = image.height, image.width
        return None

    errors = list(filter(None, map_in_threads(decode, range(len(dataset)), workers, "Decoding images")))
    if errors:
        message = " ".join(map(str, errors[:_MAX_ERRORS_SHOWN]))
        if len(errors) > _MAX_ERRORS_SHOWN:
            message += f" {len(errors) - _MAX_ERRORS_SHOWN:,} more file(s) are unreadable."
        raise BadInput(message)
    return padded, source_sizes
