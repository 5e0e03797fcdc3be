"""CIFAR ResNet-20 in pipe's loop against a plain one, and pipe's feeds against a DataLoader, on the CPU.

    python benchmarks/training.py [CIFAR_10] [--rounds 5]

Run it with nothing else busy. It exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from training_contenders import Contender, pipe_batches, pipe_steps, plain_batches, plain_steps

from pipeline.system import environment
from pipeline.system.worker import Worker

STEPS_PER_ROUND = 30
BATCHES_PER_EPOCH = 390


class Variant(NamedTuple):
    name: str
    work: Callable[[str], Iterator[object]]
    target: float | None = None
    """The speed-up over the baseline that it must reach."""


# In each list, the first is the baseline.
LOOPS = [
    Variant("plain loop", plain_steps),
    Variant("pipe train", pipe_steps, target=1.7),
    Variant("the same, fp32", partial(pipe_steps, precision="fp32")),
]
FEEDS = [
    Variant("DataLoader", plain_batches),
    Variant("dali feed", partial(pipe_batches, feed="dali"), target=8),
    Variant("memory feed", partial(pipe_batches, feed="memory"), target=20),
]


def measure(variants: list[Variant], data: str, batches: int, rounds: int) -> list[list[float]]:
    """Return each variant's images per second in each interleaved round, after a round of warm-up."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(partial(Contender, variant.work, data))) for variant in variants
        ]
        by_round = [
            [worker.call(Contender.images_per_s, batches) for worker in workers] for _ in range(rounds + 1)
        ]
    return [list(rates) for rates in zip(*by_round[1:], strict=True)]


def report(variant: Variant, rates: list[float], baseline_rates: list[float]) -> bool:
    """Print the variant's line, and return whether it missed its target."""
    ratios = [rate / baseline for rate, baseline in zip(rates, baseline_rates, strict=True)]
    ratio = statistics.median(ratios)
    line = f"{variant.name:15} {statistics.median(rates):9,.0f} images/s"
    if rates is not baseline_rates:
        line += f"  ratio {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    if variant.target:
        line += f"  target {variant.target}"
    print(line)
    return variant.target is not None and ratio < variant.target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="cifar10", help="CIFAR-10, with its training batches")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    machine = f"{environment.cpu_name()} ({', '.join(environment.cpu_features())})"
    print(f"{machine}, {environment.usable_cpus()} CPUs, median of {arguments.rounds} rounds")
    missed = False
    for variants, batches in ((LOOPS, STEPS_PER_ROUND), (FEEDS, BATCHES_PER_EPOCH)):
        all_rates = measure(variants, arguments.data, batches, arguments.rounds)
        for variant, rates in zip(variants, all_rates, strict=True):
            missed |= report(variant, rates, baseline_rates=all_rates[0])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
