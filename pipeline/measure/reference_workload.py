"""Fixed arithmetic that is timed in each round, so that a slower machine is not taken for a slower model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.measure import clock
from pipeline.measure.clock import Duration
from pipeline.system import environment

_SHAPE = (64, 48, 48)  # products so small that no BLAS starts threads of its own, which would go on spinning
_DURATION = Duration(calls=3, seconds=0.015)
_MAX_THREADS = 4


def machine_speed() -> float:
    """Return the machine's speed in matrix products per second. Only ratios on one machine mean anything."""

    def on_one_core(_: int) -> float:
        left = np.ones(_SHAPE, np.float32)
        out = np.empty_like(left)
        right = left.copy()
        call_seconds = clock.time_calls(lambda: np.matmul(left, right, out=out), _DURATION)
        products_per_call = _SHAPE[0]
        return products_per_call / float(np.median(call_seconds))

    threads = min(environment.default_threads(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        return min(pool.map(on_one_core, range(threads)))  # an engine's threads wait for the slowest
