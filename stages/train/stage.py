"""`pipe train`: trains a model, and leaves a bundle with the weights of its best epoch."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import DatasetSplits
from pipeline.engines.pytorch import TorchEngine, torch_device
from pipeline.system.distributed.dist_info import DistInfo, from_torchrun
from stages.train import launch, resume
from stages.train.options import TrainOptions

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup


def train(options: TrainOptions) -> Bundle | None:
    """Under torchrun, only rank 0 gets the bundle."""
    if dist := from_torchrun():
        if dist.is_rank0:
            return _under_torchrun(options, dist)
        with events.silenced():
            return _under_torchrun(options, dist)
    options = _resolve(options)
    ranks = options.nproc or 1
    TorchEngine.require(options.device_of(ranks - 1))
    data = options.open_data()
    return Bundle(
        launch.alone(_session, options, data) if ranks == 1 else launch.together(_session, options, ranks)
    )


def _session(options: TrainOptions, data: DatasetSplits, team: "ProcessGroup") -> Path:
    from stages.train import session  # only now, so that a process which only watches never imports torch

    return session.run(options, data, team)


def _under_torchrun(options: TrainOptions, dist: DistInfo) -> Bundle | None:
    launch.require_same_ranks(options, dist)
    device = torch_device(options.device_of(dist.local_rank))
    from pipeline.system.distributed.process_group import init_distributed

    with init_distributed(dist, device) as team:
        options = team.run_on_rank0(partial(_resolve, options))  # only rank 0 need see the bundle's disk
        path = _session(options, options.open_data(), team)
    return Bundle(path) if dist.is_rank0 else None


def _resolve(options: TrainOptions) -> TrainOptions:
    options = resume.resolve(options)
    if options.destination.out and not options.resumed_bundle:  # so that a slip is answered at once
        workspace.place_for("", options.destination.out, options.destination.overwrite)
    return options
