"""`pipe explain`: finds why a row loses accuracy, by an ablation and then layer by layer."""

from stages.explain.stage import Explanation, explain

__all__ = ["Explanation", "explain"]
