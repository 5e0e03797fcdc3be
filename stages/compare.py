"""`pipe compare`: a gate between two results. A loss must pass both the noise and a threshold."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import events, verdict
from pipeline.errors import BadInput, CheckFailed, PipeError
from pipeline.measure import rounds
from pipeline.measure.paired import ALPHA, Pairs
from pipeline.results import Result, Row

_MACHINE = ("cpu", "cpu_features", "cpus", "gpus")
# Both were measured on a shared virtual machine. Whole runs differ by this share of what single rounds do;
_DRIFT = 0.6
# and a row differs from its fellows by this much more than its rounds foretell, as its process is new.
_PROCESS_LUCK = 1.25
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
    by_id = {change.id: change for change in changes}
    for measure in (
        each for each in _MEASURES if not differing and (same_data or each != "fed_images_per_s")
    ):
        timed = {row.id: gap for row, other in both if (gap := _Gap.of(measure, row, other))}
        for name, gap in timed.items():
            others = [each for each in timed.values() if each is not gap]
            _compare_speed(by_id[name], measure, gap, others, limits)
    noises = [change.speed["images_per_s"]["noise"] for change in changes if "images_per_s" in change.speed]
    if (blind := min(noises, default=0)) > limits.max_slowdown:
        events.warn(
            f"The machine was noisy: if all the rows slowed alike, by under {blind:.0%}, it would not show."
        )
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


@dataclass(frozen=True)
class _Gap:
    """One measure of one row in the two results."""

    before: float
    after: float
    longer: float
    """The logarithm of the ratio of the times."""
    by_round: NDArray[np.float64]

    @classmethod
    def of(cls, measure: str, row: Row, other: Row) -> "_Gap | None":
        before, after, kind = getattr(row, measure), getattr(other, measure), measure
        if not (before and after) or (measure == "latency_ms" and row.id != other.id):
            return None
        if measure == "latency_ms":
            before, after, kind = before["p50"], after["p50"], "images_per_s"
        longer = math.log(before / after if kind == measure else after / before)
        return cls(
            before, after, longer, rounds.log_ratios(verdict.rates(row, kind), verdict.rates(other, kind))
        )


def _compare_speed(change: Change, measure: str, gap: _Gap, others: list[_Gap], limits: Limits) -> None:
    """Between two runs the whole machine drifts, which more rounds do not average out. The other rows show it."""
    limit, risk = math.log1p(limits.max_slowdown), ALPHA / (len(_MEASURES) * (len(others) + 1))
    noise = _reach(gap.by_round, risk) * _DRIFT
    found = {
        "base": gap.before,
        "new": gap.after,
        "slowdown": math.expm1(gap.longer),
        "noise": math.expm1(noise),
    }
    change.speed[measure] = found | {"beside_others": None, "noise_beside_others": None}
    what = _MEASURES[measure].capitalize()
    if gap.longer > max(limit, noise):
        change.failures.append(f"{what} takes {found['slowdown']:.0%} longer.")
    if others and (count := min(len(each.by_round) for each in (gap, *others))):
        beside = gap.longer - float(np.median([each.longer for each in others]))
        by_round = gap.by_round[:count] - np.mean([each.by_round[:count] for each in others], axis=0)
        error = _reach(by_round, risk) / math.sqrt(count) * _PROCESS_LUCK
        change.speed[measure] |= {
            "beside_others": math.expm1(beside),
            "noise_beside_others": math.expm1(error),
        }
        # On a quiet machine, a row is not blamed because the others got faster.
        if limit - noise < gap.longer <= max(limit, noise) and beside > max(limit, error):
            change.failures.append(f"{what} takes {math.expm1(beside):.0%} longer, going by the other rows.")


def _reach(by_round: NDArray[np.float64], risk: float) -> float:
    """How far one round may stray."""
    return rounds.student(len(by_round) - 1, risk) * float(by_round.std(ddof=1)) if len(by_round) > 1 else 0.0
