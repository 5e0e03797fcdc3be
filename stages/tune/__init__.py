"""`pipe tune`: find the fastest configuration on this machine that keeps the accuracy budget."""

from stages.tune.stage import NothingToTune, current_or_new, likely_fastest, tune

__all__ = ["NothingToTune", "current_or_new", "likely_fastest", "tune"]
