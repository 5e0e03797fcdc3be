"""Shares results and errors between ranks, so that no rank waits for one that has failed."""

from collections.abc import Callable
from typing import Any, TypeVar

from pipeline.errors import PipeError

T = TypeVar("T")

Exchange = Callable[[Any], list[Any]]
"""A collective operation: takes this rank's object, and returns the same list on every rank."""


def run_and_share(work: Callable[[], T], exchange: Exchange) -> list[T]:
    """Run `work` and exchange its outcome. Return the results, or raise the first error on every rank."""
    outcome: T | PipeError
    try:
        outcome = work()
    except PipeError as error:
        outcome = error
    outcomes = exchange(outcome)
    errors = [shared for shared in outcomes if isinstance(shared, PipeError)]
    if errors:
        raise errors[0]
    return outcomes
