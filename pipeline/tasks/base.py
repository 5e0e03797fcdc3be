"""The interface of a task."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import Scorer
from pipeline.measure.budget import AccuracyEstimator


class PredictionTask(ABC):
    """A task whose model labels images. Every command that reads a model's outputs does so through one."""

    @abstractmethod
    def decide(self, logits: Floats) -> Indices:
        """Return each image's predicted label."""

    @abstractmethod
    def probabilities(self, logits: Floats) -> NDArray[np.float64]:
        """Return the confidence in every class, for each image."""

    @abstractmethod
    def scorer(self, images: int, targets: Indices | None) -> Scorer:
        """Return an accumulator of the task's metrics over this many images."""

    @abstractmethod
    def estimator(self, reference_logits: Floats, targets: Indices | None) -> AccuracyEstimator:
        """Return an estimator of how much of the reference's accuracy another model keeps."""
