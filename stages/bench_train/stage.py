"""`pipe bench-train`: how fast a model trains, and whether the data or the model holds it back."""

from functools import partial
from typing import TYPE_CHECKING

from pipeline.data.dataset import DatasetSplits
from pipeline.feeds.registry import FEEDS
from stages.bench_train.findings import TrainingSpeed
from stages.bench_train.options import PRELOADED, Trials
from stages.train import TrainOptions, launch

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup


def bench_train(options: TrainOptions, trials: Trials) -> TrainingSpeed | None:
    """Under torchrun, only rank 0 gets the result."""
    for feed in set(trials.feeds) - {PRELOADED}:
        FEEDS[feed].require()
    return launch.anywhere(partial(_measure, trials), options)


def _measure(
    trials: Trials, options: TrainOptions, data: DatasetSplits, team: "ProcessGroup"
) -> TrainingSpeed:
    from stages.bench_train import steps  # only now, so that a process which only watches never imports torch

    return steps.measure(trials, options, data, team)
