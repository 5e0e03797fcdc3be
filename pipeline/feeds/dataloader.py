"""PyTorch's DataLoader with torchvision's transforms, as most scripts have it: the peer of pipe's feeds."""

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils import data
from torchvision import transforms

from pipeline.data.dataset import Dataset, Indices
from pipeline.feeds.base import is_fitted
from pipeline.images import augmentation
from pipeline.images.augmentation import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP, AugmentParams
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import UnreadableImage, read_image


class TorchLoader:
    """It draws its own augmentation, of the same kinds. Its workers last from one pass to the next."""

    def __init__(
        self,
        images: Dataset,
        preprocess: Preprocess,
        batch_size: int,
        device: torch.device,
        workers: int,
        kinds: tuple[str, ...] = (),
    ) -> None:
        self._device, self._order = device, list[int]()
        self._loader = data.DataLoader(
            _Pictures(images, _transform(images, preprocess, kinds)),
            batch_size,
            sampler=self._order,
            num_workers=workers,
            collate_fn=_collate,
            pin_memory=device.type == "cuda",
            persistent_workers=workers > 0,
        )

    def tensors(self, order: Indices, draws: AugmentParams | None = None) -> Iterator[Tensor]:
        self._order[:] = order.tolist()
        for batch in self._loader:
            if isinstance(batch, UnreadableImage):
                raise batch
            yield batch.to(self._device, non_blocking=True)


def _collate(samples: list[Tensor | UnreadableImage]) -> Any:
    """Return an error as a value. If it were raised, DataLoader would put a traceback in its message."""
    for sample in samples:
        if isinstance(sample, UnreadableImage):
            return sample
    return data.default_collate(samples)


class _Pictures(data.Dataset[Tensor | UnreadableImage]):
    def __init__(self, images: Dataset, transform: Any) -> None:
        self._images, self._transform = images.images, transform

    def __getitem__(self, index: int) -> Tensor | UnreadableImage:
        image = self._images[index]
        try:
            picture = read_image(image) if isinstance(image, str) else Image.fromarray(image)
        except UnreadableImage as error:
            return error
        tensor: Tensor = self._transform(picture)
        return tensor


def _transform(images: Dataset, preprocess: Preprocess, kinds: tuple[str, ...]) -> Any:
    size, interpolation = preprocess.size, transforms.InterpolationMode(preprocess.interpolation)
    frame = [int(side / preprocess.crop_fraction) for side in size]
    steps = []
    if RESIZED_CROP in kinds:
        steps.append(transforms.RandomResizedCrop(size, interpolation=interpolation))
    elif not is_fitted(images, preprocess):
        steps += [
            transforms.Resize(min(frame) if preprocess.resize == "crop" else frame, interpolation),
            transforms.CenterCrop(size),
        ]
    steps += [transforms.RandomCrop(size, augmentation.padding(size)[::-1])] * (PAD_CROP in kinds)
    steps += [transforms.RandomHorizontalFlip()] * (MIRROR in kinds)
    mean, std = (values / 255 for values in preprocess.in_grey_levels())
    steps += [transforms.ToTensor(), transforms.Normalize(mean.tolist(), std.tolist())]
    return transforms.Compose(steps + [transforms.RandomErasing(1, (0.25, 0.25), (1, 1))] * (CUTOUT in kinds))
