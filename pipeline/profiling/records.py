"""The records that every profiler returns."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Detail:
    """How many runs to profile, and what to record besides time and memory."""

    runs: int = 10
    shapes: bool = False
    stacks: bool = False


@dataclass(frozen=True)
class Operator:
    layer: str
    kind: str
    ms: float
    calls: float = 1
    memory_mb: float | None = None
    """The memory that it allocates and keeps, which is mostly its output."""
    shapes: str | None = None
    """The shapes of its inputs."""
    stack: tuple[str, ...] | None = None
    """From the innermost call outwards."""


class Profile(NamedTuple):
    operators: list[Operator]
    """Means per run, the slowest operator first."""
    trace: str
    """A timeline in Chrome's trace format."""

    @classmethod
    def of_calls(cls, calls: Iterable[Operator], runs: int, trace: str) -> "Profile":
        """Merge the calls of all runs into one mean for each operator."""
        totals: dict[object, Operator] = {}
        for call in calls:
            key = call.layer, call.kind, call.shapes, call.stack
            so_far = totals.get(key, replace(call, ms=0, calls=0, memory_mb=None))
            memory = None if call.memory_mb is None else (so_far.memory_mb or 0) + call.memory_mb / runs
            totals[key] = replace(
                so_far,
                ms=so_far.ms + call.ms / runs,
                calls=so_far.calls + call.calls / runs,
                memory_mb=memory,
            )
        operators = [replace(total, calls=round(total.calls, 3)) for total in totals.values()]
        return cls(sorted(operators, key=lambda operator: -operator.ms), trace)

    @classmethod
    def of_means(cls, in_order: list[Operator]) -> "Profile":
        """For an engine that records no timeline. The trace shows the mean times one after another."""
        spans = []
        start_us = 0.0
        for operator in in_order:
            duration_us = 1000 * operator.ms
            span = {"name": operator.layer, "cat": operator.kind, "ph": "X", "pid": 0, "tid": 0}
            spans.append(span | {"ts": start_us, "dur": duration_us})
            start_us += duration_us
        return cls.of_calls(in_order, 1, json.dumps({"traceEvents": spans}))
