"""Single-label classification: a softmax over the classes, trained by cross-entropy, measured by top-1."""

from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.bundle.manifest import Manifest
from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import Scorer, softmax, top_labels
from pipeline.measure.budget import AccuracyEstimator
from pipeline.tasks.base import BatchLoss, Forward, PredictionTask, TrainingTask, ValidationMetrics, Validator

if TYPE_CHECKING:
    from torch import Tensor

_AUXILIARY_WEIGHT = 0.3  # Szegedy et al., "Going Deeper with Convolutions"


class ClassificationTask(PredictionTask, TrainingTask):
    reports_top1 = True

    def __init__(
        self, label_smoothing: float = 0.0, *, reports_top5: bool = True, temperature: float = 1.0
    ) -> None:
        self.temperature = temperature
        self.label_smoothing = label_smoothing
        self.reports_top5 = reports_top5

    def decide(self, logits: Floats) -> Indices:
        return top_labels(logits)

    def probabilities(self, logits: Floats) -> NDArray[np.float64]:
        return softmax(logits, self.temperature)

    def scorer(self, images: int, targets: Indices | None) -> Scorer:
        return Scorer(images, targets, self.temperature)

    def estimator(self, reference_logits: Floats, targets: Indices | None) -> AccuracyEstimator:
        return AccuracyEstimator(reference_logits, targets)

    @classmethod
    def for_training(cls, manifest: Manifest, *, label_smoothing: float) -> Self:
        return cls(label_smoothing, reports_top5=manifest.architecture.classes > 5)

    def loss(self, model: Forward, images: "Tensor", targets: "Tensor") -> BatchLoss:
        import torch  # not at the top, because inference imports this module

        def cross_entropy(logits: "Tensor") -> "Tensor":
            return torch.nn.functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)

        output = model(images)
        # In training, Inception and GoogLeNet also return the logits of their auxiliary heads.
        logits, *auxiliary_heads = output if isinstance(output, tuple) else (output,)
        main_loss = cross_entropy(logits)
        auxiliary_loss = sum(cross_entropy(head) for head in auxiliary_heads if head is not None)

        top5 = logits.detach().topk(min(5, logits.shape[1])).indices
        is_mixed = targets.ndim == 2
        hits = torch.zeros_like(top5) if is_mixed else top5 == targets[:, None]
        sums = torch.stack([main_loss.detach() * len(targets), hits[:, 0].sum(), hits.sum()])
        return BatchLoss(main_loss + _AUXILIARY_WEIGHT * auxiliary_loss, sums)

    def validator(self, targets: Indices) -> Validator:
        return _AccuracyValidator(self.scorer(len(targets), targets))


class _AccuracyValidator(Validator):
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def add(self, indices: Indices, outputs: Floats) -> None:
        self._scorer.add(indices, outputs)

    def merge(self, other: Self) -> None:
        self._scorer.merge(other._scorer)

    def metrics(self) -> ValidationMetrics:
        accuracy = self._scorer.accuracy()
        assert accuracy is not None
        return ValidationMetrics(accuracy.loss, accuracy.top1, accuracy.top5, accuracy.balanced_top1)
