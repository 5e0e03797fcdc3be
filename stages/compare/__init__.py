"""`pipe compare`: a regression gate between two results."""

from stages.compare.options import Limits
from stages.compare.stage import Comparison, compare

__all__ = ["Comparison", "Limits", "compare"]
