"""`pipe explain`: where a row's accuracy went. It changes one thing at a time, then looks at layers."""

from stages.explain.stage import Explanation, explain

__all__ = ["Explanation", "explain"]
