"""`pipe bench` and `pipe eval`: accuracy, and for the first also speed, with a row for each setting."""

from stages.bench.stage import Outcome, bench, compare_rows, evaluate

__all__ = ["Outcome", "bench", "compare_rows", "evaluate"]
