"""Whether `pipe bench-train` predicts the throughput of `pipe train`, and its phases add up to a step.

    python benchmarks/forecast.py --arch resnet50 --data imagenet [--limit N]

The two processes alternate, so both report half their true rate, and only the ratios count. Run it on an
idle machine. It exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile

from turns import PIPE, Scoreboard, outputs_in_turns

EPOCHS = 3


def main() -> int:
    _, flags = argparse.ArgumentParser(description=__doc__).parse_known_args()
    flags += ["--epochs", str(EPOCHS), "--json"]
    with tempfile.TemporaryDirectory() as folder:
        commands = [*PIPE, "bench-train", *flags], [*PIPE, "train", *flags, "--out", folder]
        predicted, trained = map(json.loads, outputs_in_turns(commands, seconds=0.25))
    (row,) = predicted["rows"]
    board = Scoreboard()
    rates = [epoch["images_per_s"] for epoch in trained["history"]]
    board.ratio("the phases' sum over a step", [sum(row["phases_ms"].values())], [row["step_ms"]], 0.97, 1.03)
    for what, epoch_rates in (("train's", rates), ("train's after its first epoch", rates[1:])):
        measured = statistics.harmonic_mean(epoch_rates)
        board.ratio(f"bench-train's rate over {what}", [row["images_per_s"]], [measured], 0.95, 1.05)
    return int(bool(board.missed))


if __name__ == "__main__":
    sys.exit(main())
