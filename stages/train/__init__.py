"""`pipe train`: trains a model, and leaves a bundle with the weights of its best epoch."""

from functools import partial

from pipeline import events, workspace
from pipeline.bundle import Bundle
from pipeline.data import Data, open_data
from pipeline.engines.pytorch import TorchEngine, torch_device
from pipeline.errors import BadInput
from pipeline.training.seat import Seat, from_torchrun
from stages.train import launch, resume
from stages.train.options import TrainOptions

__all__ = ["TrainOptions", "train"]


def train(options: TrainOptions) -> Bundle | None:
    """Under torchrun, only rank 0 gets the bundle."""
    if seat := from_torchrun():
        if seat.leads:
            return _under_torchrun(options, seat)
        with events.silenced():
            return _under_torchrun(options, seat)
    options = _resolve(options)
    ranks = options.nproc or 1
    TorchEngine.require(options.device_of(ranks - 1))
    data = _open(options)
    return Bundle(launch.alone(options, data) if ranks == 1 else launch.together(options, ranks))


def _under_torchrun(options: TrainOptions, seat: Seat) -> Bundle | None:
    if options.nproc not in (None, seat.local_ranks):
        raise BadInput("torchrun has started the processes already. Leave out --nproc.")
    device = torch_device(options.device_of(seat.local_rank))
    from pipeline.training.team import joined
    from stages.train import session

    with joined(seat, device) as team:
        options = team.lead(partial(_resolve, options))  # only rank 0 need see the bundle's disk
        path = session.run(options, _open(options), team)
    return Bundle(path) if seat.leads else None


def _resolve(options: TrainOptions) -> TrainOptions:
    options = resume.resolve(options)
    if options.destination.out and not options.resumed_bundle:  # so that a slip is answered at once
        workspace.place_for("", options.destination.out, options.destination.overwrite)
    return options


def _open(options: TrainOptions) -> Data:
    events.begin(f"Reading {options.source}", minor=True)
    return open_data(options.source, skip_bad=options.skip_bad)
