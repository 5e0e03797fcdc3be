"""Finds near duplicates among thumbnails: copies that were resized, recompressed or cropped a little.

No fixed distance suits both photos and, say, solar cells that all look alike. So a pair counts only if it is
also much closer than the image is to the others.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline import events
from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats, Pixels

SIDE = 16
NO_MATCH = -1
_CANDIDATES = 8
_MAX_DISTANCE = 0.2  # between thumbnails of length 1
_MAX_RATIO_TO_NEIGHBOURS = 0.3
_MAX_RATIO_TO_STRANGERS = 0.1
_SIMILARITIES_AT_ONCE = 4_000_000
_QUERIES_AT_ONCE = 256


def thumbnail(image: Image.Image) -> Pixels:
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3))


def find(queries: Pixels, references: Pixels) -> Indices:
    """Return, for each query, the index of the reference that it nearly duplicates, or NO_MATCH."""
    matches = np.full(len(queries), NO_MATCH)
    if len(references) < 2:
        return matches
    normalized_references = _normalized(references)
    step = int(np.clip(_SIMILARITIES_AT_ONCE // len(references), 1, _QUERIES_AT_ONCE))
    for start in range(0, len(queries), step):
        chunk = slice(start, start + step)
        matches[chunk] = _find_normalized(_normalized(queries[chunk]), normalized_references)
        events.heartbeat()
    return matches


def _find_normalized(queries: Floats, references: Floats) -> Indices:
    similarities = queries.reshape(len(queries), -1) @ references.reshape(len(references), -1).T
    ranked = np.argsort(-similarities, axis=1)
    count = min(_CANDIDATES, len(references) // 2)

    def distances_from_rank(first: int) -> Floats:
        indices = ranked[:, first : first + count]
        return np.stack([_aligned_distances(queries, references[column]) for column in indices.T], axis=1)

    to_candidates = distances_from_rank(0)
    to_best = to_candidates.min(axis=1)
    to_neighbours = np.median(distances_from_rank(count), axis=1)
    # With many shots of one subject, the neighbours are all duplicates too. Strangers lie beyond those.
    to_strangers = np.median(distances_from_rank(len(references) // 4), axis=1)
    limits = np.maximum(_MAX_RATIO_TO_NEIGHBOURS * to_neighbours, _MAX_RATIO_TO_STRANGERS * to_strangers)
    is_match = (to_best < np.minimum(limits, _MAX_DISTANCE)) & queries.any(axis=(1, 2))
    best = ranked[np.arange(len(queries)), to_candidates.argmin(axis=1)]
    return np.where(is_match, best, NO_MATCH)


def _normalized(thumbnails: Pixels) -> Floats:
    """Remove brightness and contrast: each thumbnail gets mean 0 and length 1. A flat one becomes zeros."""
    values = thumbnails.astype(np.float32)
    values -= values.mean(axis=(1, 2), keepdims=True)
    values /= np.linalg.norm(values, axis=(1, 2), keepdims=True).clip(min=1)
    return values


def _aligned_distances(first: Floats, second: Floats) -> NDArray[np.float32]:
    """Return the tangent distance of each pair: the difference that no small shift or zoom explains."""
    mean = (first + second) / 2
    down, across = np.gradient(mean, axis=(1, 2))
    offsets = np.linspace(-1, 1, SIDE, dtype=np.float32)
    zoom = across * offsets + down * offsets[:, None]
    changes = np.stack([down, across, zoom, mean, np.ones_like(mean)], axis=-1)

    # The border is left out, since a shift brings new content there.
    basis = changes[:, 1:-1, 1:-1].reshape(len(mean), -1, changes.shape[-1])
    difference = (first - second)[:, 1:-1, 1:-1].reshape(len(mean), -1, 1)
    ridge = 1e-6 * np.eye(changes.shape[-1], dtype=np.float32)
    weights = np.linalg.solve(basis.mT @ basis + ridge, basis.mT @ difference)
    distances: NDArray[np.float32] = np.linalg.norm(difference - basis @ weights, axis=(1, 2))
    return distances
