"""Each vector's nearest others by cosine similarity, without comparing all pairs of a large set."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pipeline import events

_MAX_FOR_ALL_PAIRS = 10_000
_CELLS_PER_ROOT = 2
_CELLS_SEARCHED = 8
_K_MEANS_STEPS = 4
_QUERIES_AT_ONCE = 1024


def nearest(vectors: Tensor, count: int) -> Tensor:
    """Return the indices of each vector's `count` nearest others, the nearest first.

    A large set is divided into cells, and a vector is compared only with those of the cells nearest to it.
    Where those hold too few, its own index fills the rest.
    """
    vectors = functional.normalize(vectors)
    cells = _nearest_cells(vectors)
    indices = torch.arange(len(vectors))[:, None].repeat(1, count)
    similarities = torch.full(indices.shape, -math.inf)
    for cell in cells[:, 0].unique():
        events.heartbeat()
        members = (cells[:, 0] == cell).nonzero()[:, 0]
        searching = (cells == cell).any(1).nonzero()[:, 0]
        for queries in searching.split(_QUERIES_AT_ONCE):
            new_similarities = vectors[queries] @ vectors[members].T
            new_similarities[queries[:, None] == members] = -math.inf
            all_similarities = torch.cat([similarities[queries], new_similarities], dim=1)
            all_indices = torch.cat([indices[queries], members.expand(len(queries), -1)], dim=1)
            best = all_similarities.topk(count)
            similarities[queries] = best.values
            indices[queries] = all_indices.gather(1, best.indices)
    return indices


def _nearest_cells(vectors: Tensor) -> Tensor:
    """Return, for each vector, its own cell and the others to search. The cells come from k-means."""
    if len(vectors) <= _MAX_FOR_ALL_PAIRS:
        return torch.zeros(len(vectors), 1, dtype=torch.int64)

    def nearest_centres(count: int) -> Tensor:
        parts = vectors.split(_QUERIES_AT_ONCE)
        return torch.cat([(part @ centres.T).topk(count).indices for part in parts])

    cell_count = _CELLS_PER_ROOT * math.isqrt(len(vectors))
    shuffled = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
    centres = vectors[shuffled[:cell_count]]
    for _ in range(_K_MEANS_STEPS):
        sums = torch.zeros_like(centres).index_add_(0, nearest_centres(1)[:, 0], vectors)
        centres = functional.normalize(sums)
    return nearest_centres(_CELLS_SEARCHED)
