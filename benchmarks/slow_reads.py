"""Compares the DALI feed's rate when every read of a file takes 2 ms longer, as on NFS, with its usual rate.

    python benchmarks/slow_reads.py DATA [--device cuda] [--size 224]

It exits 1 if the feed keeps under 90% of its rate.
"""

import argparse
import sys
import time
from typing import IO
from unittest.mock import patch

from turns import Scoreboard

from pipeline.archives import tree
from pipeline.data.sources import open_data
from pipeline.feeds.base import Feed
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import UINT8, Preprocess
from pipeline.system.devices import Device

DELAY_SECONDS = 0.002


def images_per_s(feed: Feed, delay: float) -> float:
    open_file = tree.open_file

    def open_slowly(path: str) -> IO[bytes]:
        if delay:
            time.sleep(delay)
        return open_file(path)

    with patch.object(tree, "open_file", open_slowly):
        started = time.perf_counter()
        count = sum(len(batch.checked().indices) for batch in feed.batches())
        return count / (time.perf_counter() - started)


def compare(board: Scoreboard, feed: Feed, rounds: int) -> None:
    images_per_s(feed, delay=0)  # builds the pipeline, and fills the page cache
    usual = []
    delayed = []
    for _ in range(rounds):
        usual.append(images_per_s(feed, delay=0))
        delayed.append(images_per_s(feed, DELAY_SECONDS))
    board.ratio("DALI with slow reads, images/s: with none", delayed, usual, least=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--device", type=Device.parse, default="cpu")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--limit", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    images = open_data(options.data).first_of("train").sample(options.limit)
    preprocess = Preprocess((options.size, options.size), mean=(0, 0, 0), std=(1, 1, 1))
    board = Scoreboard()
    compare(
        board, open_feed("dali", images, preprocess, 32, options.device, input_type=UINT8), options.rounds
    )
    sys.exit(1 if board.missed else 0)


if __name__ == "__main__":
    main()
