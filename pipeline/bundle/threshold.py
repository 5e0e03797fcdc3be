"""The threshold that `pipe threshold` stores: which of a model's answers are accepted."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline import events, formatting
from pipeline.bundle.manifest import THRESHOLD, Provenance
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Floats

UNSURE = "low confidence"
UNFAMILIAR = "unlike the training images"


class KnownImages(NamedTuple):
    """The features of some training images, against which a new image's are measured (Sun et al., 2022)."""

    centre: Floats
    directions: Floats
    """Each image's features less `centre`, scaled to length 1."""

    @classmethod
    def of(cls, features: Floats) -> Self:
        centre = features.mean(axis=0)
        # Rounded as they will be stored, so that what is checked is what ships.
        return cls(centre, _unit(features - centre).astype(np.float16).astype(np.float32))

    def similarities(self, features: Floats) -> Floats:
        """Return the cosine similarity of each image to each known one."""
        return np.asarray(_unit(features - self.centre) @ self.directions.T)


@dataclass(frozen=True)
class Threshold:
    confidence: float
    """The lowest calibrated confidence that is accepted."""
    similarity: float
    """The lowest similarity to the nearest known image that is accepted."""
    known: KnownImages

    def rejections(self, confidences: NDArray[np.float64], features: Floats) -> list[str | None]:
        """Return why each answer is not accepted, or None if it is."""
        is_familiar = self.known.similarities(features).max(axis=1) >= self.similarity
        is_sure = confidences >= self.confidence
        reasons = np.select([~is_familiar, ~is_sure], [UNFAMILIAR, UNSURE], "")
        return [reason or None for reason in reasons.tolist()]

    def store(self, bundle: Bundle, findings: dict[str, Any]) -> None:
        """`findings` has the temperature, and what was measured."""
        provenance = Provenance(bundle.hashes(bundle.manifest.model_file))
        with bundle.writing(THRESHOLD, provenance) as (temporary, details):
            with temporary.open("wb") as file:
                np.savez(file, centre=self.known.centre, directions=self.known.directions.astype(np.float16))
            details.update(findings, threshold=self.confidence, similarity=self.similarity)

    @classmethod
    def of(cls, bundle: Bundle) -> Self | None:
        """Return the bundle's threshold, or None if it has none that is for these weights."""
        record = bundle.manifest.threshold
        command = f"`pipe threshold {formatting.command(bundle.path)}`"
        if record is None:
            if THRESHOLD in bundle.manifest.files:
                events.warn(
                    f"The threshold is for earlier weights, so no answer is marked. Run {command} again."
                )
            return None
        if not bundle.is_intact(THRESHOLD):
            raise BadInput(f"{bundle.path / THRESHOLD} is missing or damaged. Run {command} again.")
        with np.load(bundle.path / THRESHOLD) as arrays:
            known = KnownImages(arrays["centre"], arrays["directions"].astype(np.float32))
        return cls(record.details["threshold"], record.details["similarity"], known)


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12))
