"""`pipe compare`: a gate between two results. A loss must pass both the noise and a threshold."""

from stages.compare.options import Limits
from stages.compare.stage import Comparison, compare

__all__ = ["Comparison", "Limits", "compare"]
