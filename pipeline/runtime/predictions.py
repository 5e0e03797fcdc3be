"""An image's top labels, and whether that answer is accepted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.bundle.threshold import Threshold
from pipeline.images.preprocessing import Floats
from pipeline.measure.accuracy import require_finite
from pipeline.tasks.registry import prediction_task


@dataclass(frozen=True)
class Guess:
    """One class and the model's probability for it."""

    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    """The most probable class first. Empty if there is an `error`."""
    error: str | None = None
    accepted: bool | None = None
    """None if the bundle has no threshold."""
    reason: str | None = None
    """Why the answer is not accepted."""

    @property
    def label(self) -> str:
        return self.top[0].label

    @property
    def probability(self) -> float:
        return self.top[0].probability


class OutputReader:
    """Reads an engine's outputs: each image's logits, followed by its features if the engine gives them."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._classes = bundle.manifest.architecture.classes
        self._task = prediction_task(bundle.manifest)
        self._threshold = Threshold.of(bundle)

    @property
    def needs_features(self) -> bool:
        return self._threshold is not None

    def logits(self, outputs: Floats) -> Floats:
        return outputs[:, : self._classes]

    def features(self, outputs: Floats) -> Floats:
        return outputs[:, self._classes :]

    def predictions(self, names: Sequence[str], outputs: Floats, top: int) -> list[Prediction]:
        """Return the `top` most probable classes of each image."""
        require_finite(outputs)
        probabilities = self._task.probabilities(self.logits(outputs))
        predictions = []
        for name, row in zip(names, probabilities, strict=True):
            ranked = np.argsort(-row, kind="stable")[:top].tolist()
            guesses = [Guess(index, self._bundle.label(index), float(row[index])) for index in ranked]
            predictions.append(Prediction(name, guesses))
        if self._threshold is None:
            return predictions
        reasons = self._threshold.rejections(probabilities.max(axis=1), self.features(outputs))
        return [
            replace(prediction, accepted=reason is None, reason=reason)
            for prediction, reason in zip(predictions, reasons, strict=True)
        ]
