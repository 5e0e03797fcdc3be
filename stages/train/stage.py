"""`pipe train`: trains a model, and leaves a bundle with the weights of its best epoch."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import DatasetSplits
from stages.train import resume
from stages.train.launch import launch
from stages.train.options import TrainOptions

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup


def train(options: TrainOptions) -> Bundle | None:
    """Train or resume a run, and return its bundle. Under torchrun, ranks other than 0 return None."""
    path = launch(_train_on_rank, options, resolve=_resolve_options)
    return None if path is None else Bundle(path)


def _resolve_options(options: TrainOptions) -> TrainOptions:
    options = resume.resolve(options)
    destination = options.destination
    if destination.out and not options.resumed_bundle:
        # Refuse an --out that is taken now, and not after the data and the model have loaded.
        workspace.choose_folder("", destination.out, destination.overwrite)
    return options


def _train_on_rank(options: TrainOptions, data: DatasetSplits, group: "ProcessGroup") -> Path:
    from stages.train import session  # imported here, so that a parent of several ranks never loads torch

    return session.run(options, data, group)
