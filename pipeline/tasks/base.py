"""The interfaces of a task: one for training a model, and one for reading its outputs.

Inference imports this module and must not load torch, so torch appears here only in annotations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.bundle.manifest import Manifest
from pipeline.data.dataset import Indices
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.measure.accuracy import Scorer
from pipeline.measure.budget import AccuracyEstimator

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from torch import Tensor, nn

Forward = Callable[..., Any]
"""The model in training. It may be wrapped by DistributedDataParallel or torch.compile."""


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


class BatchLoss(NamedTuple):
    loss: "Tensor"
    """The scalar to minimize: a mean over the batch."""
    sums: "Tensor"
    """Three detached sums over the batch: the loss to report, the top-1 hits and the top-5 hits."""


class ValidationMetrics(NamedTuple):
    """The best epoch has the highest `balanced_top1` or, if there is none, the lowest `loss`."""

    loss: float
    top1: float | None = None
    top5: float | None = None
    balanced_top1: float | None = None


class Validator(ABC):
    """Accumulates one validation pass. Each rank has its own, which is pickled and sent to the others."""

    @abstractmethod
    def add(self, indices: Indices, outputs: Floats) -> None:
        """Add the outputs for the validation images with these indices."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the images that another rank validated."""

    @abstractmethod
    def metrics(self) -> ValidationMetrics: ...


class TrainingTask(ABC):
    """Owns the forward pass and the loss, so that one training loop serves every kind of model."""

    needs_labels: ClassVar[bool] = True
    default_settings: ClassVar[Mapping[str, Any]] = {}
    """Fields of TrainSettings for which the usual defaults do not suit this task."""
    images_to_visualize: ClassVar[int] = 0
    """How many validation images `visualize` takes. With 0, it is not called."""

    reports_top1 = False
    """Whether the progress line shows the top-1 hits of `BatchLoss.sums`."""
    reports_top5 = False

    @classmethod
    def for_training(cls, manifest: Manifest, *, label_smoothing: float) -> Self:
        """Return the task for the model that this manifest describes."""
        return cls()

    def to(self, device: "torch.device") -> Self:
        """Move what the task itself holds, such as a teacher model, to the training device."""
        return self

    @abstractmethod
    def loss(self, model: Forward, images: "Tensor", targets: "Tensor") -> BatchLoss:
        """Run the model on an augmented batch. This is called under autocast, and must not wait for a GPU.

        `targets` are class numbers or, under mixup and CutMix, a row of probabilities for each image.
        """

    def validation_outputs(self, model: "nn.Module", images: "Tensor") -> "Tensor":
        """Return what the validator takes for these images. It runs in eval mode, with no gradients."""
        outputs: Tensor = model(images)
        return outputs

    @abstractmethod
    def validator(self, targets: Indices) -> Validator:
        """Return an empty accumulator for a validation set with these targets."""

    def visualize(self, model: Any, images: "Tensor", preprocess: Preprocess) -> dict[str, "Image"]:
        """Return pictures of what the model has learnt, by name. The bundle keeps the best epoch's."""
        return {}
