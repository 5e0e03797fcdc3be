"""All that is decided before a first step, whether to train or only to measure training."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pipeline.bundle import splits
from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingSplits
from pipeline.data import screening
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.reading import find_images, is_image_name
from pipeline.models import blocks, heads
from pipeline.models.zoo import registry
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.loop import Labelled
from pipeline.training.settings import ALL, TrainSettings
from stages.train import defaults, feeding, model_init
from stages.train.options import TrainOptions


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    """With the model that was chosen, if none was named."""
    begun: model_init.ModelInit
    manifest: Manifest
    images: TrainingSplits
    settings: TrainSettings
    feed: str
    threads: int

    @property
    def model(self) -> nn.Module:
        return self.begun.model

    def open_feeds(self, team: ProcessGroup) -> tuple[Labelled, Labelled]:
        return feeding.open_both(
            self.feed, self.images, self.manifest, self.settings, team, self.options.workers
        )


def make(options: TrainOptions, data: DatasetSplits, team: ProcessGroup) -> Plan:
    (training, validation, carved), labels = (
        (_unlabelled(data, options), None) if options.arch == AUTOENCODER else _labelled(data)
    )
    images = TrainingSplits(training.sample(options.limit), validation.sample(options.limit), carved)
    if not options.resume_from:
        options = defaults.with_model(options, images.training)
    torch.manual_seed(options.chosen.get("seed", 0))
    begun = model_init.choose(options, images.training, labels, team)
    model, manifest = begun.model, replace(begun.manifest, data=data.source)
    architecture, preprocess = manifest.architecture, manifest.preprocess
    registry.require_fit(model, architecture, preprocess)
    task = defaults.Task(model, architecture, preprocess.size, images.training, data.mirror, begun.fine_tunes)
    settings = defaults.settings(options, task, team, begun.settings | options.chosen)
    if settings.freeze:
        blocks.freeze(
            model,
            heads.new_layers(model, architecture),
            None if settings.freeze == ALL else int(settings.freeze),
        )
    feed = feeding.choose(options.feed, images, manifest, settings, team)
    threads = options.threads or defaults.threads(
        architecture, preprocess, settings.batch_size, team.dist.local_world_size
    )
    return Plan(options, begun, manifest, images, settings, feed, threads)


def _labelled(data: DatasetSplits) -> tuple[TrainingSplits, Labels]:
    training, validation, carved = splits.for_training(data)
    assert training.targets is not None
    assert validation.targets is not None
    if len(untrained := np.setdiff1d(validation.targets, training.targets)):
        raise BadInput(
            f"The class '{validation.classes[untrained[0]]}' has no images to train on in {training.source}. "
            "Add some, or remove the class."
        )
    present = np.unique(training.targets)
    if len(present) < 2:
        raise BadInput(f"{training.describe()} has one class. Put its images in a folder for each class.")
    labels = data.labels(tuple(training.classes[index] for index in present))
    return TrainingSplits(training, validation, carved), labels


def _unlabelled(data: DatasetSplits, options: TrainOptions) -> TrainingSplits:
    """Where there are classes, the images that a classifier will be scored on are held out here too."""
    root = Path(data.source)
    if (
        list(data.readers) == [ALL_SPLIT]
        and root.is_dir()
        and any(is_image_name(each.name) for each in root.iterdir())
    ):
        everything = Dataset(data.source, ALL_SPLIT, find_images(root))
        data = DatasetSplits(
            data.source,
            {ALL_SPLIT: lambda: screening.readable(everything) if options.skip_bad else everything},
        )
    return splits.for_training(data, needs_labels=False)
