"""Pictures of what a PatchVAE has learnt."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.models.zoo.patchvae import PatchVae

_CELL, _GAP = 64, 2
_MARK = np.array([255, 60, 0], np.float32)
_PARTS_SHOWN = 32


@torch.no_grad()
def draw(model: PatchVae, images: torch.Tensor, preprocess: Preprocess) -> dict[str, Image.Image]:
    """Each image above its reconstruction; and a row for each image, with a column for each part."""
    code = model.eval().encode(images)
    originals, rebuilt = (
        _pixels(each.float().cpu().numpy(), preprocess) for each in (images, model.decode(code.latent))
    )
    scale = model.design.scale
    maps = code.occurrence[:, :_PARTS_SHOWN].cpu().numpy().repeat(scale, 2).repeat(scale, 3)[..., None]
    dimmed = originals.mean(axis=3, keepdims=True)[:, None] * 0.6
    marked = dimmed * (1 - 0.85 * maps) + _MARK * 0.85 * maps
    return {
        "reconstructions": _sheet(np.stack([originals, rebuilt])),
        "parts": _sheet(np.concatenate([originals[:, None], marked], axis=1)),
    }


def _pixels(images: Floats, preprocess: Preprocess) -> Floats:
    mean, std = preprocess.in_grey_levels()
    pictures = images.transpose(0, 2, 3, 1) * std + mean
    return np.asarray(pictures[..., ::-1] if preprocess.channel_order == "bgr" else pictures).clip(0, 255)


def _sheet(cells: NDArray[np.floating]) -> Image.Image:
    """From rows, columns, height, width and colour."""
    zoom = max(_CELL // cells.shape[2], 1)
    enlarged = cells.repeat(zoom, 2).repeat(zoom, 3)
    framed = np.pad(enlarged, [(0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)], constant_values=255)
    rows, columns, height, width, _ = framed.shape
    return Image.fromarray(
        framed.swapaxes(1, 2).reshape(rows * height, columns * width, 3).round().astype(np.uint8)
    )
