"""`pipe bench` and `pipe eval`: accuracy, and in `bench` also speed, of each configuration."""

from stages.bench.stage import Outcome, bench, evaluate, measure_rows

__all__ = ["Outcome", "bench", "evaluate", "measure_rows"]
