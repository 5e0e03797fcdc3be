"""The peak memory of `pipe compress` on many images, against that on a tenth of them.

    python benchmarks/compression_memory.py BUNDLE IMAGES

IMAGES is how many of the bundle's own data to use, apart from its test set. Both searches fit and distil one
student. It exits 1 if the peak grows by more than a quarter.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from turns import PIPE, Scoreboard, cost_of

from stages.compress.options import CONVOLUTIONAL_STUDENT

_BUDGET = 0.95  # which a few hundred images can show


def peak_megabytes(bundle: Path, images: int, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as work:
        flags = ["--limit", images, "--keep-accuracy", _BUDGET, "--time-limit", seconds]
        flags += ["--method", "distill", "--student", CONVOLUTIONAL_STUDENT]
        _, peak = cost_of([*PIPE, "compress", bundle, *flags, "--out", Path(work, "compressed")])
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=int)
    parser.add_argument("--seconds", type=float, default=900, help="of each search")
    options = parser.parse_args()

    many = peak_megabytes(options.bundle, options.images, options.seconds)
    few = peak_megabytes(options.bundle, options.images // 10, options.seconds)
    board = Scoreboard()
    board.ratio("compress on ten times the images, peak MB: itself", [many], [few], most=1.25)
    sys.exit(1 if board.missed else 0)


if __name__ == "__main__":
    main()
