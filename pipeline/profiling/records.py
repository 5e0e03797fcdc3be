"""What every profiler gives."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Detail:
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
    """What it allocates and keeps, which is mostly its output."""
    shapes: str | None = None
    """Of its inputs."""
    stack: tuple[str, ...] | None = None
    """From the innermost call outwards."""


class Profile(NamedTuple):
    operators: list[Operator]
    """For one run, the slowest first."""
    trace: str
    """In Chrome's format."""

    @classmethod
    def of_calls(cls, calls: Iterable[Operator], runs: int, trace: str) -> "Profile":
        """From every call of every run."""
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
        found = (replace(each, calls=round(each.calls, 3)) for each in totals.values())
        return cls(sorted(found, key=lambda each: -each.ms), trace)

    @classmethod
    def of_means(cls, in_order: list[Operator]) -> "Profile":
        """For an engine that keeps no timeline: the trace lays one mean run out end to end."""
        spans, at = [], 0.0
        for each in in_order:
            spans.append(
                {
                    "name": each.layer,
                    "cat": each.kind,
                    "ph": "X",
                    "pid": 0,
                    "tid": 0,
                    "ts": at,
                    "dur": 1000 * each.ms,
                }
            )
            at += 1000 * each.ms
        return cls.of_calls(in_order, 1, json.dumps({"traceEvents": spans}))
