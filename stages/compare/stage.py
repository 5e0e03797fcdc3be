"""`pipe compare`: a gate between two results. A loss must pass both the noise and a threshold."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline import events
from pipeline.errors import BadInput, CheckFailed, PipeError
from pipeline.measure import rounds
from pipeline.measure.accuracy import NO_LABEL
from pipeline.measure.paired import ALPHA, PairedCounts
from pipeline.results import verdict
from pipeline.results.records import Result, Row
from pipeline.system import environment
from stages.compare.options import Limits

_CLASS_LEEWAY = 10  # one class may lose this many times what the total may
_MISFIT = 0.15  # an engine follows the machine's pace only to within this share of its change


class _Measure(NamedTuple):
    name: str
    leeway: float
    """How much further whole runs stray than their rounds foretell, as seen on a shared virtual machine."""


_MEASURES = {
    "images_per_s": _Measure("The engine", 1.6),
    "latency_ms": _Measure("The median batch", 2.5),
    "fed_images_per_s": _Measure("The way from files to labels", 2),
}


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
    before, after = environment.machine(base.environment), environment.machine(new.environment)
    differing = [key for key in before if before[key] != after[key]]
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
        if not change.failures and row.verdict != "lost" and _is_broken(other, limits, same_data):
            change.failures.append(f"Its verdict is now lost. {other.verdict_reason}")
        is_fed_alike = same_data and (row.feed == other.feed or row.tuned)
        for measure in (
            each for each in _MEASURES if not differing and (is_fed_alike or each != "fed_images_per_s")
        ):
            _compare_speed(change, measure, row, other, limits, rows=len(both))
    noises = [change.speed["images_per_s"]["noise"] for change in changes if "images_per_s" in change.speed]
    if (blind := max(noises, default=0)) > limits.max_slowdown:
        events.warn(
            f"The machine was noisy, so a slowdown of up to {blind:.0%} may not show. Raise --rounds."
        )
    taken = {change.new_id for change in changes}
    return Comparison(limits, changes, [row.id for row in new.ran if row.id not in taken], not_compared)


def _is_broken(row: Row, limits: Limits, same_data: bool) -> bool:
    """In a way that the total hides."""
    classes = (row.comparison or {}).get("ruined_classes") or () if same_data else ()
    drops = (each["reference_recall"] - each["recall"] for each in classes)
    return NO_LABEL in (row.top_labels or ()) or any(drop > _CLASS_LEEWAY * limits.max_drop for drop in drops)


def _counterpart(row: Row, new: Result) -> Row | None:
    """Tuning may settle on another setting each time, so a tuned row pairs with the one of its objective."""
    retuned = (other for other in new.rows if row.tuned and other.objective == row.objective)
    if found := next(retuned, None) or new.row(row.id):
        return found
    # The default feed is another where there is no DALI.
    refed = [other for other in new.rows if other.id == row.id.replace(f"-{row.feed}", f"-{other.feed}")]
    has_dali = new.environment.get("versions", {}).get("dali")
    return refed[0] if len(refed) == 1 and row.feed == "dali" and not has_dali else None


def _pairs(base: Result, row: Row, new: Result, other: Row) -> PairedCounts:
    images, before, after = base.data["images"], base.marks(row), new.marks(other)
    right, net = round((row.top1 or 0) * images), round(((row.top1 or 0) - (other.top1 or 0)) * images)
    # A result without each image's label gives only the totals, which then count as all that changed.
    gained = PairedCounts.of(before, after).gained if before is not None and after is not None else 0
    gained = max(gained, -net)
    return PairedCounts(images, right - gained - net, gained + net, gained)


def _compare_accuracy(
    change: Change, pairs: PairedCounts, before: float, after: float, limits: Limits
) -> None:
    change.top1 = {
        "base": before,
        "new": after,
        "interval": list(pairs.interval()),
        "mcnemar_p": pairs.mcnemar(),
    }
    if -pairs.difference > limits.max_drop and pairs.chance_of_such_a_loss() <= ALPHA:
        change.failures.append(f"Its top-1 fell from {before:.2%} to {after:.2%}.")


def _compare_speed(change: Change, measure: str, row: Row, other: Row, limits: Limits, rows: int) -> None:
    """Between two runs a machine drifts, which more rounds do not average out. Its pace shows how far."""
    before, after, kind = getattr(row, measure), getattr(other, measure), measure
    if not (before and after) or (measure == "latency_ms" and row.id != other.id):
        return
    if measure == "latency_ms":
        before, after, kind = before["p50"], after["p50"], "images_per_s"
    longer = math.log(before / after if kind == measure else after / before)
    gaps, paces = (
        rounds.log_ratios(verdict.rates(row, k), verdict.rates(other, k)) for k in (kind, "machine_pace")
    )
    if row.device != "cpu" or len(paces) < len(gaps):  # the pace is the CPU's, and says nothing of a GPU
        paces = 0 * gaps
    drift, noise = 0.0, 0.0
    if len(gaps) > 1:
        drift, strays = float(paces[: len(gaps)].mean()), gaps - paces[: len(gaps)]
        error = float(strays.std(ddof=1)) / math.sqrt(len(gaps))
        noise = _MEASURES[measure].leeway * (
            rounds.student(len(gaps) - 1, ALPHA / rows) * error + _MISFIT * abs(drift)
        )
    figures = {"slowdown": longer, "machine_slowdown": drift, "own_slowdown": longer - drift, "noise": noise}
    found = change.speed[measure] = {"base": before, "new": after} | {
        k: math.expm1(v) for k, v in figures.items()
    }
    if longer > 0 and found["own_slowdown"] > max(limits.max_slowdown, found["noise"]):
        allowing = f", allowing for the machine's own {found['machine_slowdown']:+.0%}" * (
            abs(drift) >= 0.005
        )
        change.failures.append(
            f"{_MEASURES[measure].name} takes {found['own_slowdown']:.0%} longer{allowing}."
        )
