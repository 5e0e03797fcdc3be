"""`pipe train`: trains a model, and leaves a bundle with the weights of its best epoch."""

from stages.train.options import TrainOptions
from stages.train.stage import train

__all__ = ["TrainOptions", "train"]
