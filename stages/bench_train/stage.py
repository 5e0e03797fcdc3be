"""`pipe bench-train`: how fast a model trains, and whether the data or the model is the bottleneck."""

from functools import partial
from typing import TYPE_CHECKING

from pipeline.data.dataset import DatasetSplits
from pipeline.feeds.registry import FEEDS
from stages.bench_train.options import PRELOADED, Trials
from stages.bench_train.results import TrainingSpeed
from stages.train import TrainOptions
from stages.train.launch import launch

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup


def bench_train(options: TrainOptions, trials: Trials) -> TrainingSpeed | None:
    """Time training steps. Under torchrun, ranks other than 0 return None."""
    for feed in set(trials.feeds) - {PRELOADED}:
        FEEDS[feed].require()
    return launch(partial(_measure, trials), options, isolate=True)


def _measure(
    trials: Trials, options: TrainOptions, data: DatasetSplits, group: "ProcessGroup"
) -> TrainingSpeed:
    from stages.bench_train import steps  # imported here, so that the parent process never loads torch

    return steps.measure(trials, options, data, group)
