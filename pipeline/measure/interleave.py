"""Times several things in alternation, so that a machine whose speed drifts affects them all equally."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from pipeline import events

T = TypeVar("T")

_PAUSE_SECONDS = 0.02  # lets the previous contender's threads stop spinning


def interleaved(
    contenders: Sequence[T],
    rounds: int,
    activity: str | None = None,
    is_active: Callable[[T], bool] = lambda _: True,
) -> Iterator[tuple[int, T]]:
    """Yield (round number, contender) for every contender in every round. The caller times each one.

    A contender is skipped while `is_active` is false for it. With an `activity`, progress is reported.
    """
    schedule: Iterable[tuple[int, T]] = itertools.product(range(rounds), contenders)
    if activity:
        schedule = events.track(schedule, activity, rounds * len(contenders))
    for round_number, contender in schedule:
        if is_active(contender):
            time.sleep(_PAUSE_SECONDS)
            yield round_number, contender
