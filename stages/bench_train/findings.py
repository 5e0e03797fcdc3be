"""The former name of `results`, which stages/cli/document.py still imports."""

from stages.bench_train.results import TrainingRow

__all__ = ["TrainingRow"]
