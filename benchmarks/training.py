"""CIFAR ResNet-20 in pipe's loop against a plain one, and pipe's feeds against a DataLoader, on the CPU.

    python benchmarks/training.py [CIFAR_10] [--rounds 5]

Run it with nothing else busy. It exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from training_contenders import Contender, pipe_batches, pipe_steps, plain_batches, plain_steps

from pipeline.system import environment
from pipeline.system.worker import Worker

STEPS, EPOCH = 30, 390
# The batches in a round, then for each contender its target and its work. The first is the peer.
RACES: list[tuple[int, dict[str, tuple[float, Any]]]] = [
    (
        STEPS,
        {
            "plain loop": (0, [plain_steps]),
            "pipe train": (1.7, [pipe_steps]),
            "the same, fp32": (0, [pipe_steps, "fp32"]),
        },
    ),
    (
        EPOCH,
        {
            "DataLoader": (0, [plain_batches]),
            "dali feed": (8, [pipe_batches, "dali"]),
            "memory feed": (20, [pipe_batches, "memory"]),
        },
    ),
]


def race(data: str, batches: int, works: list[Any], rounds: int) -> list[list[float]]:
    """Each contender's images per second in each round. They take turns, after one round of warming up."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(partial(Contender, work, data, *args))) for work, *args in works
        ]
        rates = [
            [worker.call(Contender.images_per_s, batches) for worker in workers] for _ in range(rounds + 1)
        ]
    return [list(own) for own in zip(*rates[1:], strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="cifar10", help="CIFAR-10, with its training batches")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    machine = f"{environment.cpu_name()} ({', '.join(environment.cpu_features())})"
    print(f"{machine}, {environment.usable_cpus()} CPUs, median of {arguments.rounds} rounds")
    missed = False
    for batches, contenders in RACES:
        rates = race(arguments.data, batches, [work for _, work in contenders.values()], arguments.rounds)
        for (name, (target, _)), own in zip(contenders.items(), rates, strict=True):
            ratios = [ours / theirs for ours, theirs in zip(own, rates[0], strict=True)]
            missed |= statistics.median(ratios) < target
            verdict = f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            columns = f"{name:15} {statistics.median(own):9,.0f} images/s", verdict * (own is not rates[0])
            print(*columns, f"target {target}" * bool(target), sep="  ")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
