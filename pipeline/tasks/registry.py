"""Which task a model has."""

from pipeline.bundle.manifest import Manifest
from pipeline.tasks.base import PredictionTask
from pipeline.tasks.classification import ClassificationTask


def prediction_task(manifest: Manifest) -> PredictionTask:
    """Return the task by which a bundle's outputs are read. Format 1 holds only single-label classifiers."""
    return ClassificationTask()
