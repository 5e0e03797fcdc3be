"""`pipe compare`: a regression gate between two results. A loss must exceed a limit and the noise."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np

from pipeline import events
from pipeline.errors import BadInput, CheckFailed, PipeError
from pipeline.measure import rounds
from pipeline.measure.accuracy import NO_LABEL
from pipeline.measure.paired import ALPHA, PairedCounts
from pipeline.results import verdict
from pipeline.results.fields import Rate
from pipeline.results.records import Result, Row
from pipeline.results.schema_hints import Interval
from pipeline.system import environment
from stages.compare.options import Limits

_CLASS_DROP_FACTOR = 10  # one class may lose this many times what the total may
_DRIFT_ERROR = 0.15  # an engine follows the machine's drift only to within this share of it
_MIN_MENTIONED_DRIFT = 0.005


class _SpeedMetric(NamedTuple):
    field: str
    name: str
    rate: Rate
    """The rate whose rounds show its noise."""
    noise_factor: float
    """How much more whole runs vary than their rounds predict, as measured on a shared virtual machine."""


_ENGINE = _SpeedMetric("images_per_s", "The engine", "images_per_s", noise_factor=1.6)
_LATENCY = _SpeedMetric("latency_ms", "The median batch", "images_per_s", noise_factor=2.5)
_END_TO_END = _SpeedMetric("fed_images_per_s", "End-to-end inference", "fed_images_per_s", noise_factor=2)


class Top1Change(TypedDict):
    base: float
    """A fraction."""
    new: float
    """A fraction."""
    interval: Interval
    """The ends of a 95% confidence interval of their difference."""
    mcnemar_p: float


class SpeedChange(TypedDict):
    base: float
    new: float
    slowdown: float
    """Extra time, as a share of the baseline's."""
    machine_slowdown: float
    """The slowdown of a fixed workload between the two runs."""
    own_slowdown: float
    """slowdown without machine_slowdown."""
    noise: float
    """The largest own_slowdown that noise could explain."""


@dataclass
class Change:
    """How one row of the baseline differs in the new result."""

    id: str
    new_id: str | None = None
    """Null if the row is missing."""
    top1: Top1Change | None = None
    speed: dict[str, SpeedChange] = field(default_factory=dict)
    """For images_per_s, latency_ms (p50) and fed_images_per_s."""
    failures: list[str] = field(default_factory=list)
    """Empty if it passes."""


@dataclass(frozen=True)
class Comparison:
    limits: Limits
    """max_drop and max_slowdown, as fractions, and strict."""
    changes: list[Change]
    """One for each row that ran in the baseline."""
    added: list[str]
    """Ids of the rows that are new."""
    not_compared: list[str]
    """What could not be compared, and why."""

    def error(self) -> PipeError | None:
        """Return the error that fails the command, if there is one."""
        failed = [change for change in self.changes if change.failures]
        if failed:
            first, *others = failed
            more = f" {len(others)} more row(s) fail too." if others else ""
            remedy = "If that is intended, make the new result the baseline."
            return CheckFailed(f"{first.id}: {first.failures[0]}{more} {remedy}")
        if self.limits.strict and self.not_compared:
            return BadInput(f"{self.not_compared[0]} Measure both in the same way, or leave out --strict.")
        return None


def compare(base: Result, new: Result, limits: Limits) -> Comparison:
    if not base.ran:
        raise BadInput("No row ran in the baseline, so there is nothing to compare with. Name another.")
    gate = _Gate(base, new, limits)
    not_compared = gate.not_comparable()
    for reason in not_compared:
        events.warn(reason)

    changes = [gate.compare_row(row) for row in base.ran]
    noises = [change.speed[_ENGINE.field]["noise"] for change in changes if _ENGINE.field in change.speed]
    worst_noise = max(noises, default=0)
    if worst_noise > limits.max_slowdown:
        events.warn(
            f"The machine was noisy, so a slowdown of up to {worst_noise:.0%} may not show. Raise --rounds."
        )
    matched_ids = {change.new_id for change in changes}
    added = [row.id for row in new.ran if row.id not in matched_ids]
    return Comparison(limits, changes, added, not_compared)


class _Gate:
    def __init__(self, base: Result, new: Result, limits: Limits) -> None:
        self._base = base
        self._new = new
        self._limits = limits
        self._is_same_data = base.data["fingerprint"] == new.data["fingerprint"]
        base_machine = environment.machine(dict(base.environment))
        new_machine = environment.machine(dict(new.environment))
        self._machine_differences = [key for key in base_machine if base_machine[key] != new_machine[key]]
        self._ran_in_both: list[tuple[Row, Row]] = []
        for row in base.ran:
            new_row = _counterpart(row, new)
            if new_row and new_row.status == "ok":
                self._ran_in_both.append((row, new_row))

    def not_comparable(self) -> list[str]:
        """Return a sentence for accuracy and one for speed, if they cannot be compared."""
        reasons = []
        if not self._is_same_data:
            reasons.append("Accuracy cannot be compared, since the results have different test images.")
        elif any(row.top1 is None or new_row.top1 is None for row, new_row in self._ran_in_both):
            reasons.append("Accuracy cannot be compared, since the images have no labels.")
        if any(row.images_per_s for row, _ in self._ran_in_both):
            if self._machine_differences:
                differences = ", ".join(self._machine_differences)
                reasons.append(f"Speed cannot be compared, since the machines differ in {differences}.")
            elif not all(new_row.images_per_s for _, new_row in self._ran_in_both):
                reasons.append("Speed cannot be compared, since the new result was not timed.")
        return reasons

    def compare_row(self, row: Row) -> Change:
        new_row = _counterpart(row, self._new)
        change = Change(row.id, new_row.id if new_row else None)
        if new_row is None or new_row.status != "ok":
            status = f"{new_row.status} ({new_row.reason})" if new_row else "missing"
            change.failures.append(f"It ran in the baseline, and is now {status}.")
            return change
        self._compare_top1(change, row, new_row)
        if not change.failures and row.verdict != "lost" and self._has_hidden_loss(new_row):
            change.failures.append(f"Its verdict is now lost. {new_row.verdict_reason}")
        for metric in self._comparable_metrics(row, new_row):
            self._compare_speed(change, metric, row, new_row)
        return change

    def _compare_top1(self, change: Change, row: Row, new_row: Row) -> None:
        if not self._is_same_data or row.top1 is None or new_row.top1 is None:
            return
        images = self._base.data["images"]
        correct = round(row.top1 * images)
        net_lost = round((row.top1 - new_row.top1) * images)
        # A result without each image's label gives only the totals, which then count as all that changed.
        gained = max(-net_lost, 0)
        base_correct = self._base.marks(row)
        new_correct = self._new.marks(new_row)
        if base_correct is not None and new_correct is not None:
            gained = max(gained, PairedCounts.of(base_correct, new_correct).gained)
        lost = gained + net_lost
        pairs = PairedCounts(images, both=correct - lost, lost=lost, gained=gained)

        change.top1 = Top1Change(
            base=row.top1, new=new_row.top1, interval=list(pairs.interval()), mcnemar_p=pairs.mcnemar()
        )
        if -pairs.difference > self._limits.max_drop and pairs.loss_p_value() <= ALPHA:
            change.failures.append(f"Its top-1 fell from {row.top1:.2%} to {new_row.top1:.2%}.")

    def _has_hidden_loss(self, row: Row) -> bool:
        """Return whether the row has what top-1 hides: outputs that are not finite, or a lost class."""
        if NO_LABEL in (row.top_labels or ()):
            return True
        if not self._is_same_data or not row.comparison:
            return False
        max_class_drop = _CLASS_DROP_FACTOR * self._limits.max_drop
        return any(
            regressed["reference_recall"] - regressed["recall"] > max_class_drop
            for regressed in row.comparison.get("ruined_classes") or ()
        )

    def _comparable_metrics(self, row: Row, new_row: Row) -> list[_SpeedMetric]:
        if self._machine_differences:
            return []
        metrics = [_ENGINE]
        if row.id == new_row.id:  # a retuned row may have another batch size
            metrics.append(_LATENCY)
        if self._is_same_data and (row.feed == new_row.feed or row.tuned):
            metrics.append(_END_TO_END)
        return metrics

    def _compare_speed(self, change: Change, metric: _SpeedMetric, row: Row, new_row: Row) -> None:
        before = _value(metric, row)
        after = _value(metric, new_row)
        if not before or not after:
            return
        log_slowdown = math.log(after / before if metric is _LATENCY else before / after)
        log_drift, log_noise = _drift_and_noise(metric, row, new_row, comparisons=len(self._ran_in_both))
        speed = SpeedChange(
            base=before,
            new=after,
            slowdown=math.expm1(log_slowdown),
            machine_slowdown=math.expm1(log_drift),
            own_slowdown=math.expm1(log_slowdown - log_drift),
            noise=math.expm1(log_noise),
        )
        change.speed[metric.field] = speed
        if log_slowdown > 0 and speed["own_slowdown"] > max(self._limits.max_slowdown, speed["noise"]):
            failure = f"{metric.name} is {speed['own_slowdown']:.0%} slower"
            if abs(log_drift) >= _MIN_MENTIONED_DRIFT:
                failure += f", after correcting for the machine's drift of {speed['machine_slowdown']:+.0%}"
            change.failures.append(f"{failure}.")


def _counterpart(row: Row, new: Result) -> Row | None:
    """Return the row of the new result that this row of the baseline is compared with."""
    if row.tuned:  # tuning may settle on another configuration each time
        for new_row in new.rows:
            if new_row.objective == row.objective and new_row.model == row.model:
                return new_row
    same = new.row(row.id)
    if same:
        return same
    has_dali = new.environment.get("versions", {}).get("dali")
    if row.feed != "dali" or has_dali:
        return None
    # Where there is no DALI, the same row runs with another default feed.
    alike = [new_row for new_row in new.rows if (new_row.model, new_row.config) == (row.model, row.config)]
    return alike[0] if len(alike) == 1 else None


def _value(metric: _SpeedMetric, row: Row) -> float | None:
    if metric is _LATENCY:
        return row.latency_ms["p50"] if row.latency_ms else None
    return row.fed_images_per_s if metric is _END_TO_END else row.images_per_s


def _drift_and_noise(metric: _SpeedMetric, row: Row, new_row: Row, comparisons: int) -> tuple[float, float]:
    """Return how much the machine itself slowed between the runs, and the noise left, both as log ratios.

    More rounds do not average out the drift between two runs, so the reference workload measures it.
    """
    slowdowns = rounds.log_ratios(verdict.rates(row, metric.rate), verdict.rates(new_row, metric.rate))
    round_count = len(slowdowns)
    if round_count < 2:
        return 0.0, 0.0
    drifts = rounds.log_ratios(verdict.rates(row, "machine_pace"), verdict.rates(new_row, "machine_pace"))
    drifts = drifts[:round_count]
    if row.device != "cpu" or len(drifts) < round_count:  # the workload says nothing about a GPU
        drifts = np.zeros(round_count)
    drift = float(drifts.mean())
    standard_error = float((slowdowns - drifts).std(ddof=1)) / math.sqrt(round_count)
    critical_value = rounds.t_critical_value(round_count - 1, ALPHA / comparisons)  # Bonferroni's correction
    return drift, metric.noise_factor * (critical_value * standard_error + _DRIFT_ERROR * abs(drift))
