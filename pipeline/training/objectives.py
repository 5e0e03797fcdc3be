"""What a run minimises, and how an epoch is judged: by labels, or by the model's own loss."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import Scorer

_AUXILIARY_WEIGHT = 0.3  # Szegedy et al., "Going Deeper with Convolutions"


class Validation(NamedTuple):
    loss: float
    top1: float | None = None
    top5: float | None = None
    balanced_top1: float | None = None


@dataclass
class Classifying:
    label_smoothing: float
    classes: int = 0
    """Known from the first step on."""

    def loss(self, output: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What to minimise, and the batch's sums of the loss to show, of top-1 hits and of top-5 hits."""
        logits, *auxiliary = output if isinstance(output, tuple) else (output,)
        main, *extra = (
            functional.cross_entropy(each, targets, label_smoothing=self.label_smoothing)
            for each in (logits, *auxiliary)
            if each is not None
        )
        self.classes = logits.shape[1]
        hits = logits.detach().topk(min(5, self.classes)).indices == targets[:, None]
        sums = torch.stack([main.detach() * len(targets), hits[:, 0].sum(), hits.sum()])
        return main + _AUXILIARY_WEIGHT * sum(extra), sums

    def tally(self, targets: Indices) -> Scorer:
        return Scorer(len(targets), targets)

    def conclude(self, tallies: list[Any]) -> Validation:
        for other in tallies[1:]:
            tallies[0].merge(other)
        return Validation(**vars(tallies[0].accuracy()))


class Rebuilding:
    """For a model whose output is each image's loss."""

    classes = 0

    def loss(self, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return output.mean(), functional.pad(output.detach().sum()[None], (0, 2))

    def tally(self, targets: Indices) -> "_Losses":
        return _Losses()

    def conclude(self, tallies: list[Any]) -> Validation:
        return Validation(float(np.mean([loss for losses in tallies for loss in losses])))


class _Losses(list[float]):
    def add(self, indices: Indices, losses: Floats) -> None:
        self.extend(losses.tolist())
