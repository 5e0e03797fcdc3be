"""A compressed bundle against its original, from files to labels through `pipe predict`, on the CPU.

    python benchmarks/compression_speed.py COMPRESSED PHOTOS [--least 2.2] [--nncf]

Both are tuned first, if they are not yet. PHOTOS should be test images: a cascade's speed depends on them.
--nncf adds OpenVINO with NNCF and its request queue, for an original that is one of timm's architectures.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import loops
from turns import PIPE, Scoreboard, race_streams

import pipe_classifier
from pipeline.bundle.store import Bundle
from pipeline.results import tuning
from pipeline.system.worker import Worker

_PASSES = 100


def tuned_predict(bundle: Bundle, photos: Path) -> list[object]:
    if not any(tuning.is_current(bundle, stored) for stored in tuning.stored(bundle)):
        pipe_classifier.tune_settings(bundle.path, device="cpu")
    return [*PIPE, "predict", *[photos] * _PASSES, "--bundle", bundle.path, "--format", "jsonl", "--top", 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("compressed", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--least", type=float, default=0, help="the ratio to the original that must be met")
    parser.add_argument("--nncf", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6, help="of each turn")
    options = parser.parse_args()

    compressed = Bundle(options.compressed)
    original = compressed.original()
    commands = {
        "compressed": tuned_predict(compressed, options.photos),
        "original": tuned_predict(original, options.photos),
    }
    with tempfile.TemporaryDirectory() as work:
        if options.nncf:  # with timm's own weights, which take the same time
            model = original.manifest.architecture.name.removeprefix("timm/")
            with Worker(loops.Chores) as chores:
                chores.call(loops.Chores.make_files, model, Path(work), options.photos)
            peers = Path(__file__).with_name("peers.py")
            commands["OpenVINO with NNCF"] = [
                sys.executable,
                peers,
                "openvino-queue",
                model,
                work,
                options.photos,
            ]
        rates = race_streams(commands, options.rounds, options.seconds)

    board = Scoreboard()
    ours = rates.pop("compressed")
    for name, theirs in rates.items():
        board.ratio(
            f"files to labels, images/s: {name}", ours, theirs, options.least if name == "original" else 0
        )
    sys.exit(1 if board.missed else 0)


if __name__ == "__main__":
    main()
