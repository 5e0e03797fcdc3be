"""Groups the images of a data set that are copies of one another: resized, recompressed or cropped a little.

As in `data.near_duplicates`, a pair counts only if it is also much closer than the image is to the others.
That module looks a few images up among a bundle's stored thumbnails. This one searches all against all, and
aligns larger thumbnails, so it finds deeper crops.
"""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from pipeline import events
from pipeline.audit import alignment, neighbours
from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Pixels

_CANDIDATES = 4
_ORDINARY = slice(8, 15)  # the neighbours, by rank, that show how close images get when they are not copies
_MAX_DISTANCE = 0.3
_MAX_RATIO_TO_ORDINARY = 0.35
_ALWAYS_A_COPY = 0.02  # with many shots of one subject, the neighbours are all copies too
_IMAGES_AT_ONCE = 1000


def group_numbers(thumbnails: Pixels, digests: list[str], features: Tensor | None) -> Indices:
    """Return a number for each image, which its copies share. Images with one digest are always copies."""
    _, firsts, positions = np.unique(digests, return_index=True, return_inverse=True)
    distinct_features = None if features is None else features[firsts]
    pairs = _near_pairs(torch.from_numpy(thumbnails[firsts]), distinct_features).numpy()
    return _components(pairs, len(firsts))[positions]


def merged(numbers: Indices, subjects: list[str]) -> Indices:
    """Return `group_numbers` with the groups joined that share a subject. An image of "" has none."""
    first_of_subject: dict[str, int] = {}
    pairs = [
        (first_of_subject.setdefault(subject, number), number)
        for subject, number in zip(subjects, numbers.tolist(), strict=True)
        if subject
    ]
    return _components(np.array(pairs, np.int64).reshape(-1, 2), numbers.max() + 1)[numbers]


def _components(pairs: Indices, count: int) -> Indices:
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, numbers = connected_components(links, directed=False)
    return np.asarray(numbers, np.int64)


def _near_pairs(thumbnails: Tensor, features: Tensor | None) -> Tensor:
    events.begin("Finding similar images", minor=True)
    coarse = functional.avg_pool2d(thumbnails.float(), 4).flatten(1)  # coarse, so that a crop stays near
    similar = neighbours.nearest(coarse - coarse.mean(1, keepdim=True), _ORDINARY.stop)
    candidates = similar[:, :_CANDIDATES]
    if features is not None:
        candidates = torch.cat([candidates, neighbours.nearest(features - features.mean(0), _CANDIDATES)], 1)

    copies = []
    parts = torch.arange(len(thumbnails)).split(_IMAGES_AT_ONCE)
    for images in events.track(parts, "Comparing similar images", len(parts)):
        pairs = _paired(images, candidates[images]).unique(dim=0)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        distances = alignment.distances(thumbnails, pairs)
        is_close = (distances < _MAX_DISTANCE) & _has_detail(thumbnails[pairs[:, 0]])
        close = pairs[is_close]
        copies.append(close[distances[is_close] < _limits(thumbnails, close[:, 0], similar)])
    return torch.cat(copies)


def _limits(thumbnails: Tensor, images: Tensor, similar: Tensor) -> Tensor:
    """Return, for each of these images, the distance under which another is its copy."""
    if len(thumbnails) <= _ORDINARY.stop:  # too few to tell what is ordinary
        return torch.full(images.shape, _MAX_DISTANCE)
    distinct, positions = images.unique(return_inverse=True)
    ordinary = similar[distinct, _ORDINARY]
    distances = alignment.distances(thumbnails, _paired(distinct, ordinary)).view(ordinary.shape)
    return (_MAX_RATIO_TO_ORDINARY * distances.median(1).values).clamp(min=_ALWAYS_A_COPY)[positions]


def _paired(images: Tensor, others: Tensor) -> Tensor:
    """Pair each image with every index in its row of `others`."""
    return torch.stack([images.repeat_interleave(others.shape[1]), others.flatten()], dim=1)


def _has_detail(thumbnails: Tensor) -> Tensor:
    """Any two blank images would align."""
    return thumbnails.float().std(dim=(1, 2)) > 1
