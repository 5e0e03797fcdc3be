"""Augmentation of whole batches on the model's device, so that it is the same behind every feed."""

import torch
from torch import Tensor
from torch.nn import functional

_SHIFT_SHARE = 1 / 8  # He et al.'s four pixels in 32


def shift_and_mirror(images: Tensor, *, mirror: bool) -> Tensor:
    """Pad with the mean colour and crop each image at a random place; mirror half of them."""
    count, channels, height, width = images.shape
    pad_y, pad_x = int(height * _SHIFT_SHARE), int(width * _SHIFT_SHARE)

    def window(length: int, pad: int) -> Tensor:
        start = torch.randint(2 * pad + 1, (count, 1), device=images.device)
        return start + torch.arange(length, device=images.device)

    rows, columns = window(height, pad_y), window(width, pad_x)
    if mirror:
        columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images.permute(0, 2, 3, 1), (0, 0, pad_x, pad_x, pad_y, pad_y))
    first_rows = torch.arange(count, device=images.device)[:, None] * padded.shape[1]
    pixels = (first_rows + rows)[:, :, None] * padded.shape[2] + columns[:, None, :]
    picked = padded.reshape(-1, channels).index_select(0, pixels.flatten())
    return picked.view(count, height, width, channels).permute(0, 3, 1, 2)
