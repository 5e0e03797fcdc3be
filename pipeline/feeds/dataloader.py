"""PyTorch's DataLoader with torchvision's transforms, as most scripts use it: a baseline for pipe's feeds."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torchvision import transforms

from pipeline.data.dataset import Dataset, Indices
from pipeline.feeds.base import is_fitted
from pipeline.images import augmentation
from pipeline.images.augmentation import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP, AugmentParams
from pipeline.images.preprocessing import Preprocess, ValueRange
from pipeline.images.reading import UnreadableImage


class TorchLoader:
    """Draws its own augmentation, of the same kinds. Its workers persist from one pass to the next."""

    def __init__(
        self,
        dataset: Dataset,
        preprocess: Preprocess,
        batch_size: int,
        device: torch.device,
        workers: int,
        kinds: tuple[str, ...] = (),
    ) -> None:
        self._device = device
        self._order: list[int] = []
        self._loader = data.DataLoader(
            _TransformedDataset(dataset, preprocess.value_range, _transform(dataset, preprocess, kinds)),
            batch_size,
            sampler=self._order,
            num_workers=workers,
            collate_fn=_collate,
            pin_memory=device.type == "cuda",
            persistent_workers=workers > 0,
        )

    def tensors(self, order: Indices, augment: AugmentParams | None = None) -> Iterator[Tensor]:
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


class _TransformedDataset(data.Dataset[Tensor | UnreadableImage]):
    def __init__(self, dataset: Dataset, value_range: ValueRange | None, transform: Any) -> None:
        self._dataset = dataset
        self._value_range = value_range
        self._transform = transform

    def __getitem__(self, index: int) -> Tensor | UnreadableImage:
        try:
            image = self._dataset.read(index, self._value_range)
        except UnreadableImage as error:
            return error
        tensor: Tensor = self._transform(image)
        return tensor


def _transform(dataset: Dataset, preprocess: Preprocess, kinds: tuple[str, ...]) -> Any:
    size = preprocess.size
    interpolation = transforms.InterpolationMode(preprocess.interpolation)
    steps = []
    if RESIZED_CROP in kinds:
        steps.append(transforms.RandomResizedCrop(size, interpolation=interpolation))
    elif not is_fitted(dataset, preprocess):
        resize_to = min(preprocess.frame_size) if preprocess.resize == "crop" else preprocess.frame_size
        steps.append(transforms.Resize(resize_to, interpolation))
        steps.append(transforms.CenterCrop(size))
    if PAD_CROP in kinds:
        steps.append(transforms.RandomCrop(size, padding=augmentation.padding(size)[::-1]))
    if MIRROR in kinds:
        steps.append(transforms.RandomHorizontalFlip())
    mean, std = preprocess.mean_std_255()
    steps.append(transforms.ToTensor())
    steps.append(transforms.Normalize((mean / 255).tolist(), (std / 255).tolist()))
    if CUTOUT in kinds:
        steps.append(transforms.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1)))
    return transforms.Compose(steps)
