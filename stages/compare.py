"""`pipe compare`: a gate between two results. A loss must pass both the noise and a threshold."""

import math
from dataclasses import dataclass, field
from typing import Any

from pipeline import events, verdict
from pipeline.errors import BadInput, CheckFailed, PipeError
from pipeline.measure import rounds
from pipeline.measure.paired import ALPHA, Pairs
from pipeline.results import Result, Row

_MACHINE = ("cpu", "cpu_features", "cpus", "gpus")
_MEASURES = {
    "images_per_s": "the engine",
    "latency_ms": "the median latency",
    "fed_images_per_s": "files to labels",
}


@dataclass(frozen=True)
class Limits:
    max_drop: float = 0.005
    """In top-1, as a fraction."""
    max_slowdown: float = 0.1
    """Extra time, as a share of the baseline's."""
    strict: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.max_drop <= 1:
            raise BadInput(
                f"--max-drop takes a fraction or a percentage, as in 0.005 or 0.5%, not {self.max_drop:g}."
            )
        if not 0 <= self.max_slowdown < math.inf:
            raise BadInput(f"--max-slowdown takes 0 or more, as in 0.1 or 10%, not {self.max_slowdown:g}.")


@dataclass
class Change:
    id: str
    new_id: str | None = None
    top1: dict[str, Any] | None = None
    speed: dict[str, dict[str, Any]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    limits: Limits
    changes: list[Change]
    added: list[str]
    not_compared: list[str]

    def error(self) -> PipeError | None:
        if failed := [change for change in self.changes if change.failures]:
            more = f" {len(failed) - 1} more row(s) fail too." * (len(failed) > 1)
            remedy = "If that is meant, make the new result the baseline."
            return CheckFailed(f"{failed[0].id}: {failed[0].failures[0]}{more} {remedy}")
        if self.limits.strict and self.not_compared:
            return BadInput(f"{self.not_compared[0]} Measure both alike, or leave out --strict.")
        return None


def compare(base: Result, new: Result, limits: Limits) -> Comparison:
    if not base.ran:
        raise BadInput(
            "No row ran in the baseline, so there is nothing to hold the new result to. Name another."
        )
    pairs = [(row, _counterpart(row, new)) for row in base.ran]
    both = [(row, other) for row, other in pairs if other and other.status == "ok"]
    same_data = base.data["fingerprint"] == new.data["fingerprint"]
    differing = [key for key in _MACHINE if base.environment.get(key) != new.environment.get(key)]
    not_compared = []
    if not same_data:
        not_compared.append("Accuracy cannot be compared, since the results were scored on different images.")
    elif any(row.top1 is None or other.top1 is None for row, other in both):
        not_compared.append("Accuracy cannot be compared, since the images have no labels.")
    if any(row.images_per_s for row, _ in both):
        if differing:
            not_compared.append(
                f"Speed cannot be compared, since the machines differ in {', '.join(differing)}."
            )
        elif not all(other.images_per_s for _, other in both):
            not_compared.append("Speed cannot be compared, since the new result was not timed.")
    for sentence in not_compared:
        events.warn(sentence)

    changes = []
    for row, other in pairs:
        changes.append(change := Change(row.id, other.id if other else None))
        if other is None or other.status != "ok":
            fate = f"{other.status} ({other.reason})" if other else "missing"
            change.failures.append(f"It ran in the baseline, and is now {fate}.")
            continue
        if same_data and row.top1 is not None and other.top1 is not None:
            _compare_accuracy(change, _pairs(base, row, new, other), row.top1, other.top1, limits)
        for measure in _MEASURES if not differing else ():
            if same_data or measure != "fed_images_per_s":
                _compare_speed(change, measure, row, other, limits, tests=len(both))
    taken = {change.new_id for change in changes}
    return Comparison(limits, changes, [row.id for row in new.ran if row.id not in taken], not_compared)


def _counterpart(row: Row, new: Result) -> Row | None:
    """Tuning may settle on another setting each time, so a tuned row pairs with the one of its objective."""
    retuned = (other for other in new.rows if row.tuned and other.objective == row.objective)
    return new.row(row.id) or next(retuned, None)


def _pairs(base: Result, row: Row, new: Result, other: Row) -> Pairs:
    images, before, after = base.data["images"], base.marks(row), new.marks(other)
    right, net = round((row.top1 or 0) * images), round(((row.top1 or 0) - (other.top1 or 0)) * images)
    # A result without each image's label gives only the totals, which then count as all that changed.
    gained = Pairs.of(before, after).gained if before is not None and after is not None else 0
    gained = max(gained, -net)
    return Pairs(images, right - gained - net, gained + net, gained)


def _compare_accuracy(change: Change, pairs: Pairs, before: float, after: float, limits: Limits) -> None:
    change.top1 = {
        "base": before,
        "new": after,
        "interval": list(pairs.interval()),
        "mcnemar_p": pairs.mcnemar(),
    }
    if -pairs.difference > limits.max_drop and pairs.chance_of_such_a_loss() <= ALPHA:
        change.failures.append(f"Its top-1 fell from {before:.2%} to {after:.2%}.")


def _compare_speed(change: Change, measure: str, row: Row, other: Row, limits: Limits, tests: int) -> None:
    before, after = getattr(row, measure), getattr(other, measure)
    if measure == "latency_ms":
        is_alike = before and after and row.id == other.id
        before, after = (before["p50"], after["p50"]) if is_alike else (None, None)
    if not (before and after):
        return
    slowdown = (after / before if measure == "latency_ms" else before / after) - 1
    kind = "images_per_s" if measure == "latency_ms" else measure
    noise = rounds.noise_between(verdict.rates(row, kind), verdict.rates(other, kind), ALPHA / tests)
    change.speed[measure] = {"base": before, "new": after, "slowdown": slowdown, "noise": noise}
    if slowdown > max(limits.max_slowdown, noise):
        change.failures.append(f"{_MEASURES[measure].capitalize()} takes {slowdown:.0%} longer.")
