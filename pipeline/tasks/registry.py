"""Which task a model has."""

from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import Manifest
from pipeline.tasks.base import PredictionTask, TrainingTask
from pipeline.tasks.classification import ClassificationTask


def prediction_task(manifest: Manifest) -> PredictionTask:
    """Return the task by which a bundle's outputs are read. Format 1 holds only single-label classifiers."""
    return ClassificationTask()


def training_task_class(arch: str | None) -> type[TrainingTask]:
    """Return the kind of task that trains this `--arch`."""
    if arch == AUTOENCODER:
        from pipeline.tasks.reconstruction import ReconstructionTask  # which imports torch

        return ReconstructionTask
    return ClassificationTask
