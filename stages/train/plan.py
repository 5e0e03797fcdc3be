"""All that is decided before a first step, whether to train or only to measure training."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pipeline.bundle import splits
from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingRoles
from pipeline.data import screening
from pipeline.data.dataset import WHOLE, Data, Dataset
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.reading import find_images, is_image_name
from pipeline.models import blocks, heads
from pipeline.models.zoo import registry
from pipeline.system.distributed.process_group import Team
from pipeline.training.loop import Labelled
from pipeline.training.settings import ALL, TrainSettings
from stages.train import defaults, feeding, model_init
from stages.train.options import TrainOptions


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    """With the model that was chosen, if none was named."""
    begun: model_init.Start
    manifest: Manifest
    images: TrainingRoles
    settings: TrainSettings
    feed: str
    threads: int

    @property
    def model(self) -> nn.Module:
        return self.begun.model

    def open_feeds(self, team: Team) -> tuple[Labelled, Labelled]:
        return feeding.open_both(
            self.feed, self.images, self.manifest, self.settings, team, self.options.workers
        )


def make(options: TrainOptions, data: Data, team: Team) -> Plan:
    (training, judging, carved), labels = (
        (_unlabelled(data, options), None) if options.arch == AUTOENCODER else _labelled(data)
    )
    images = TrainingRoles(training.sample(options.limit), judging.sample(options.limit), carved)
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
        architecture, preprocess, settings.batch_size, team.seat.local_ranks
    )
    return Plan(options, begun, manifest, images, settings, feed, threads)


def _labelled(data: Data) -> tuple[TrainingRoles, Labels]:
    training, judging, carved = splits.for_training(data)
    assert training.targets is not None
    assert judging.targets is not None
    if len(untrained := np.setdiff1d(judging.targets, training.targets)):
        raise BadInput(
            f"The class '{judging.classes[untrained[0]]}' has no images to train on in {training.source}. "
            "Add some, or remove the class."
        )
    present = np.unique(training.targets)
    if len(present) < 2:
        raise BadInput(f"{training.describe()} has one class. Put its images in a folder for each class.")
    labels = data.labels(tuple(training.classes[index] for index in present))
    return TrainingRoles(training, judging, carved), labels


def _unlabelled(data: Data, options: TrainOptions) -> TrainingRoles:
    """Where there are classes, the images that a classifier will be scored on are held out here too."""
    root = Path(data.source)
    if (
        list(data.readers) == [WHOLE]
        and root.is_dir()
        and any(is_image_name(each.name) for each in root.iterdir())
    ):
        everything = Dataset(data.source, WHOLE, find_images(root))
        data = Data(
            data.source, {WHOLE: lambda: screening.readable(everything) if options.skip_bad else everything}
        )
    return splits.for_training(data, needs_labels=False)
