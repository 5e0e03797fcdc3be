"""How far apart two thumbnails are once one is shifted and zoomed onto the other, as a crop would need."""

import torch
from torch import Tensor
from torch.nn import functional

SIDE = 32
_STEPS_AT_SIDE = {8: 3, 16: 3, SIDE: 2}  # coarse to fine, since one step moves at most about a pixel
_MAX_CHANGE = 0.35  # of the zoom, and of the shift in half widths
_PAIRS_AT_ONCE = 256


def distances(thumbnails: Tensor, pairs: Tensor) -> Tensor:
    """Return, for each pair of indices, a distance from 0 for a copy to about 1.4 for unrelated images."""
    parts = [_distances(*thumbnails[part.T].float()) for part in pairs.split(_PAIRS_AT_ONCE) if len(part)]
    return torch.cat(parts) if parts else torch.empty(0)


def _distances(fixed: Tensor, moving: Tensor) -> Tensor:
    """Lucas-Kanade alignment, and then the distance between the details of the two where they overlap."""
    warp = torch.zeros(len(fixed), 4)  # the zoom and the shift, across and then down
    for side, steps in _STEPS_AT_SIDE.items():
        small_fixed = functional.avg_pool2d(fixed, SIDE // side)
        small_moving = functional.avg_pool2d(moving, SIDE // side)
        for _ in range(steps):
            warp += _step(small_fixed, *_warped(small_moving, warp))
            warp.clamp_(-_MAX_CHANGE, _MAX_CHANGE)
    aligned, overlap = _warped(moving, warp)
    difference = _normalized(_details(fixed), overlap) - _normalized(_details(aligned), overlap)
    return difference.square().sum((1, 2)).sqrt()


def _positions(side: int) -> Tensor:
    """Return the centres of the pixels along one axis, from -1 to 1."""
    return (2 * torch.arange(side) + 1) / side - 1


def _warped(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """Return the warped images, and 1 for each pixel that came from inside its image."""
    side = images.shape[-1]
    positions = _positions(side)
    across = positions * (1 + warp[:, 0:1]) + warp[:, 1:2]
    down = positions * (1 + warp[:, 2:3]) + warp[:, 3:4]
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=-1)
    warped = functional.grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)
    limit = 1 - 0.5 / side
    overlap = (across.abs() < limit)[:, None, :] & (down.abs() < limit)[:, :, None]
    return warped[:, 0], overlap.float()


def _step(fixed: Tensor, warped: Tensor, overlap: Tensor) -> Tensor:
    """Return the change of the warp that best explains the difference, by one Gauss-Newton step."""
    side = fixed.shape[-1]
    fixed = _normalized(fixed, overlap, keep_outside=True)
    warped = _normalized(warped, overlap, keep_outside=True)
    down, across = torch.gradient((fixed + warped) / 2, spacing=2 / side, dim=(1, 2))
    positions = _positions(side)
    effects = torch.stack([across * positions, across, down * positions[:, None], down], dim=1)
    effects = (effects * overlap[:, None]).flatten(2)
    difference = (fixed - warped).flatten(1)[:, :, None]
    ridge = 1e-2 * torch.eye(4)
    change: Tensor = torch.linalg.solve(effects @ effects.mT + ridge, effects @ difference)
    return change[:, :, 0]


def _details(images: Tensor) -> Tensor:
    """Remove the broad shading, which unrelated photos share, and the finest detail, which resizing blurs."""
    return _blurred(images, radius=1) - _blurred(images, radius=4)


def _blurred(images: Tensor, radius: int) -> Tensor:
    """A box filter as two matrix products, which is many times faster than pooling."""
    window = torch.ones(SIDE, SIDE).triu(-radius).tril(radius)
    window /= window.sum(1, keepdim=True)
    return window @ images @ window.T


def _normalized(images: Tensor, overlap: Tensor, *, keep_outside: bool = False) -> Tensor:
    """Give the overlap mean 0 and length 1, which removes brightness and contrast."""
    mean = (images * overlap).sum((1, 2), keepdim=True) / overlap.sum((1, 2), keepdim=True)
    centred = images - mean
    length = (centred * overlap).norm(dim=(1, 2), keepdim=True).clamp(min=1e-3)
    normalized: Tensor = centred / length
    return normalized if keep_outside else normalized * overlap
