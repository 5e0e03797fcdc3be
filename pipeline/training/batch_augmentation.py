"""The augmentations that apply to a batch after any feed. They draw from torch's generator."""

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from pipeline.images.augmentation import CUTMIX, MIXUP, RANDAUGMENT
from pipeline.images.preprocessing import Preprocess
from pipeline.training.settings import TrainSettings


class BatchAugmenter:
    """Applies RandAugment to each image, and then mixup or CutMix to the batch."""

    def __init__(
        self, settings: TrainSettings, preprocess: Preprocess, classes: int, device: torch.device
    ) -> None:
        mean, std = preprocess.mean_std_255()
        self._mean = torch.from_numpy(mean).to(device)[:, None, None]
        self._std = torch.from_numpy(std).to(device)[:, None, None]
        self._is_bgr = preprocess.channel_order == "bgr"

        self._randaugment = None
        if RANDAUGMENT in settings.augment:
            self._randaugment = v2.RandAugment(
                magnitude=settings.randaugment_magnitude,
                interpolation=InterpolationMode.BILINEAR,
                fill=(mean[::-1] if self._is_bgr else mean).clip(0, 255).tolist(),
            )
        mixers = []
        if MIXUP in settings.augment:
            mixers.append(v2.MixUp(alpha=float(settings.mixup_alpha), num_classes=classes))
        if CUTMIX in settings.augment:
            mixers.append(v2.CutMix(alpha=float(settings.cutmix_alpha), num_classes=classes))
        self._mix = v2.RandomChoice(mixers) if mixers else None

    def __call__(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images, channels-last, and their targets. Those of mixed images are probabilities."""
        if self._randaugment is not None:
            # A call draws one set of operations, so a whole batch would get the same.
            pixels = [self._randaugment(image) for image in self._to_rgb_bytes(images)]
            images = self._normalize(torch.stack(pixels))
        if self._mix is not None:
            images, targets = self._mix(images, targets)
        return images.contiguous(memory_format=torch.channels_last), targets

    def _to_rgb_bytes(self, images: Tensor) -> Tensor:
        pixels = (images * self._std + self._mean).round().clamp(0, 255)
        return self._reordered(pixels.to(torch.uint8)).contiguous()

    def _normalize(self, rgb_bytes: Tensor) -> Tensor:
        return (self._reordered(rgb_bytes) - self._mean) / self._std

    def _reordered(self, images: Tensor) -> Tensor:
        """Swap BGR and RGB. A list of channels as an index would make the host wait for the GPU."""
        return images.flip(1) if self._is_bgr else images
