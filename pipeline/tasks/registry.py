"""Which task a model has."""

from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import Manifest
from pipeline.tasks.base import PredictionTask, TrainingTask
from pipeline.tasks.classification import ClassificationTask


def prediction_task(manifest: Manifest) -> PredictionTask:
    """Return the task by which a bundle's outputs are read. So far all are single-label classifiers."""
    threshold = manifest.threshold
    return ClassificationTask(temperature=threshold.details["temperature"] if threshold else 1.0)


def training_task_class(arch: str | None) -> type[TrainingTask]:
    """Return the kind of task that trains this `--arch`."""
    if arch == AUTOENCODER:
        from pipeline.tasks.reconstruction import ReconstructionTask  # which imports torch

        return ReconstructionTask
    return ClassificationTask
