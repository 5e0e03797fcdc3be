"""`pipe tune`: the fastest setting on this machine that keeps the accuracy budget."""

from stages.tune.stage import NothingToTune, current, current_or_new, holds, tune

__all__ = ["NothingToTune", "current", "current_or_new", "holds", "tune"]
