"""Single-label classification: a softmax over the classes, measured by top-1 accuracy."""

import numpy as np
from numpy.typing import NDArray

from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import Scorer, log_softmax, top_labels
from pipeline.measure.budget import AccuracyEstimator
from pipeline.tasks.base import PredictionTask


class ClassificationTask(PredictionTask):
    def decide(self, logits: Floats) -> Indices:
        return top_labels(logits)

    def probabilities(self, logits: Floats) -> NDArray[np.float64]:
        return np.exp(log_softmax(logits))

    def scorer(self, images: int, targets: Indices | None) -> Scorer:
        return Scorer(images, targets)

    def estimator(self, reference_logits: Floats, targets: Indices | None) -> AccuracyEstimator:
        return AccuracyEstimator(reference_logits, targets)
