"""Pretraining with no labels: a PatchVAE learns to reconstruct its input."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.models.zoo.patchvae import PatchVae
from pipeline.tasks.base import BatchLoss, Forward, TrainingTask, ValidationMetrics, Validator

_CELL_PIXELS = 64
_GAP_PIXELS = 2
_HIGHLIGHT_RGB = np.array([255, 60, 0], np.float32)
_MAX_PARTS_SHOWN = 32


class ReconstructionTask(TrainingTask):
    """The model's output is each image's loss, since that includes KL terms of its latent variables."""

    needs_labels = False
    default_settings: ClassVar[Mapping[str, Any]] = {
        "optimizer": "adam",
        "lr": 3e-3,
        "augment": (),
        "balance": False,
        "label_smoothing": 0.0,
    }
    images_to_visualize = 12

    def loss(self, model: Forward, images: Tensor, targets: Tensor) -> BatchLoss:
        losses = model(images)
        sums = functional.pad(losses.detach().sum()[None], (0, 2))  # [loss, 0, 0]: no top-1 or top-5 hits
        return BatchLoss(losses.mean(), sums)

    def validator(self, targets: Indices) -> Validator:
        return _MeanLossValidator()

    def visualize(self, model: PatchVae, images: Tensor, preprocess: Preprocess) -> dict[str, Image.Image]:
        """Draw each image above its reconstruction, and a grid of where each part occurs in each image."""
        code = model.encode(images)
        originals = _to_rgb(images, preprocess)
        reconstructions = _to_rgb(model.decode(code.latent), preprocess)

        scale = model.design.scale
        occurrence = code.occurrence[:, :_MAX_PARTS_SHOWN].cpu().numpy()
        maps = occurrence.repeat(scale, 2).repeat(scale, 3)[..., None]
        dimmed = originals.mean(axis=3, keepdims=True)[:, None] * 0.6
        highlighted = dimmed * (1 - 0.85 * maps) + _HIGHLIGHT_RGB * 0.85 * maps
        return {
            "reconstructions": _image_grid(np.stack([originals, reconstructions])),
            "parts": _image_grid(np.concatenate([originals[:, None], highlighted], axis=1)),
        }


class _MeanLossValidator(Validator):
    def __init__(self) -> None:
        self._losses: list[float] = []

    def add(self, indices: Indices, outputs: Floats) -> None:
        self._losses.extend(outputs.tolist())

    def merge(self, other: Self) -> None:
        self._losses.extend(other._losses)

    def metrics(self) -> ValidationMetrics:
        return ValidationMetrics(loss=float(np.mean(self._losses)))


def _to_rgb(images: Tensor, preprocess: Preprocess) -> Floats:
    """Undo the normalization, and return NHWC pixels from 0 to 255."""
    mean, std = preprocess.mean_std_255()
    pixels = images.float().cpu().numpy().transpose(0, 2, 3, 1) * std + mean
    if preprocess.channel_order == "bgr":
        pixels = pixels[..., ::-1]
    return np.asarray(pixels).clip(0, 255)


def _image_grid(cells: NDArray[np.floating]) -> Image.Image:
    """Tile an array of shape (rows, columns, height, width, 3) into one image."""
    zoom = max(_CELL_PIXELS // cells.shape[2], 1)
    enlarged = cells.repeat(zoom, 2).repeat(zoom, 3)
    padding = [(0, 0), (0, 0), (0, _GAP_PIXELS), (0, _GAP_PIXELS), (0, 0)]
    framed = np.pad(enlarged, padding, constant_values=255)
    rows, columns, height, width, _ = framed.shape
    grid = framed.swapaxes(1, 2).reshape(rows * height, columns * width, 3)
    return Image.fromarray(grid.round().astype(np.uint8))
