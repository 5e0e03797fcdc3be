"""Knowledge distillation: a student learns a teacher's probabilities (Hinton et al., 2015)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.tasks.base import BatchLoss, Forward
from pipeline.tasks.classification import ClassificationTask

_TEMPERATURE = 2.0
_WEIGHT_OF_LABELS = 0.25


class DistillationTask(ClassificationTask):
    def __init__(self, teacher: Callable[[Tensor], Tensor], *, has_labels: bool) -> None:
        """The `teacher` gets each batch as the student does, with the same crops and flips."""
        super().__init__()
        self._teacher = teacher
        self._has_labels = has_labels

    def loss(self, model: Forward, images: Tensor, targets: Tensor) -> BatchLoss:
        taught = self._teacher(images).float()
        logits = model(images).float()
        loss = _TEMPERATURE**2 * functional.kl_div(
            (logits / _TEMPERATURE).log_softmax(1),
            (taught / _TEMPERATURE).log_softmax(1),
            reduction="batchmean",
            log_target=True,
        )
        if self._has_labels:
            loss = torch.lerp(loss, functional.cross_entropy(logits, targets), _WEIGHT_OF_LABELS)
        agreements = (logits.argmax(1) == taught.argmax(1)).sum()
        return BatchLoss(loss, torch.stack([loss.detach() * len(images), agreements, agreements]))
