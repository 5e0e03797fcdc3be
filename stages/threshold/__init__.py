"""`pipe threshold`: calibrates a model's probabilities, and stores which of its answers to accept."""

from stages.threshold.options import ThresholdOptions
from stages.threshold.stage import Findings, fit, remove

__all__ = ["Findings", "ThresholdOptions", "fit", "remove"]
