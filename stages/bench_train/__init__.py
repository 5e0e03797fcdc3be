"""`pipe bench-train`: how fast a model trains, and whether the data or the model holds it back."""

from stages.bench_train.findings import TrainingSpeed, Trials
from stages.bench_train.stage import bench_train

__all__ = ["TrainingSpeed", "Trials", "bench_train"]
