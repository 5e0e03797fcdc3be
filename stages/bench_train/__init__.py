"""`pipe bench-train`: how fast a model trains, and whether the data or the model is the bottleneck."""

from stages.bench_train.options import Trials
from stages.bench_train.results import TrainingSpeed
from stages.bench_train.stage import bench_train

__all__ = ["TrainingSpeed", "Trials", "bench_train"]
