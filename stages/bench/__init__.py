"""`pipe bench` and `pipe eval`: accuracy, and in `bench` also speed, of each configuration.

A row is one configuration (engine, device, precision, batch size...) with one feed. In reading order:

    stage            the entry points
    selection        chooses the configurations
    rows             makes them rows, adds the reference, and gives each row its file
    evaluation_set   the test images, with the warnings about them
    schedule         starts a child process for each row, and interleaves their rounds
    runner           what each child process runs
    ranks            `pipe eval` under torchrun

The verdicts and the recommendation are in pipeline/results/.
"""

from stages.bench.stage import Outcome, bench, evaluate, measure_rows

__all__ = ["Outcome", "bench", "evaluate", "measure_rows"]
