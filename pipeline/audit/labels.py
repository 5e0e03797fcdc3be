"""Finds the labels most likely to be wrong, by a head that never saw the image or a copy of it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.dataset import Indices
from pipeline.training.logistic_regression import Examples, Solver, held_out_logits

FOLDS = 5
_MAX_PROBABILITY = 0.5  # of a suspect's own label
_CONTRADICTED = 0.5  # the score above which another class is likelier than the label
_WEIGHT_OF_CONTRADICTED = 0.1  # not 0, or a hard class could lose all its images


class Suspects(NamedTuple):
    """One entry in each array for each suspect, the most suspect first."""

    indices: Indices
    suggested: Indices
    """The likeliest class other than its label."""
    scores: NDArray[np.float64]
    """From 0 to 1. Above 0.5, the suggested class is likelier than its label."""


def suspects(features: Tensor, targets: Indices, folds: Indices) -> Suspects:
    """`targets` number the classes from 0, and each class needs images in several folds."""
    counts = np.bincount(targets)
    # Halfway to balanced: unweighted, a rare class is all suspects, and balanced, it draws in its neighbours.
    weights = torch.from_numpy(counts[targets] ** -0.5).float()
    examples = Examples(features, torch.from_numpy(targets), weights / weights.mean())
    fold_numbers = torch.from_numpy(folds)
    is_held_out = fold_numbers == fold_numbers[0]
    penalty = (
        Solver(examples.select(~is_held_out), len(counts)).fit_best(examples.select(is_held_out)).penalty
    )
    first_pass = _rank(held_out_logits(examples, fold_numbers, len(counts), penalty), targets)

    # Wrong labels blur the head, so it is fitted again with little weight on those that it contradicts.
    contradicted = first_pass.indices[first_pass.scores > _CONTRADICTED]
    examples.weights[contradicted] *= _WEIGHT_OF_CONTRADICTED
    return _rank(held_out_logits(examples, fold_numbers, len(counts), penalty), targets)


def _rank(logits: Tensor, targets: Indices) -> Suspects:
    probabilities = logits.softmax(1).numpy()
    images = np.arange(len(targets))
    of_label = probabilities[images, targets].astype(np.float64)
    probabilities[images, targets] = -1
    scores = (1 + probabilities.max(axis=1) - of_label) / 2
    # Among many classes a right label is often under a half too, so its rival must be half as likely.
    is_suspect = (of_label < _MAX_PROBABILITY) & (2 * probabilities.max(axis=1) > of_label)
    ranked = np.argsort(-scores, kind="stable")
    listed = ranked[is_suspect[ranked]]
    return Suspects(listed, probabilities.argmax(axis=1)[listed], scores[listed])
