"""Where things go on a chart, in percent of its box, so that its text keeps its size at any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pipeline import formatting
from stages.report.tables import Entry

_MOST_TICKS = 6
_MARGIN = 0.07
_BADGE = (5, 9)  # across and up
_MOST_EPOCHS = 120


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def over(cls, values: Iterable[float], *, is_log: bool = False, least_span: float = 0.01) -> "Axis":
        seen = [math.log10(max(value, 1e-9)) if is_log else value for value in values]
        middle, span = (max(seen) + min(seen)) / 2, max(max(seen) - min(seen), 0.4 if is_log else least_span)
        return cls(middle - span * (0.5 + _MARGIN), middle + span * (0.5 + _MARGIN), is_log)

    def at(self, value: float) -> float:
        value = math.log10(max(value, 1e-9)) if self.is_log else value
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self, most: float = math.inf) -> list[tuple[float, str]]:
        if self.is_log:
            powers = range(math.floor(self.low), math.ceil(self.high) + 1)
            choices = [
                [d * 10.0**p for p in powers for d in digits]
                for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
            ]
        else:
            unit = 10.0 ** math.floor(math.log10((self.high - self.low) / _MOST_TICKS))
            steps = (unit * digit for digit in (1, 2, 5, 10))
            choices = [
                [step * n for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]
                for step in steps
            ]
        inside = [
            [value for value in values if 0 <= self.at(value) <= 100 and value <= most] for values in choices
        ]
        picked = next((values for values in inside if len(values) <= _MOST_TICKS), inside[-1])
        return [
            (self.at(value), f"{value / 1000:,.6g}k" if value >= 1e4 else f"{value:,.6g}") for value in picked
        ]


def _segments(points: Sequence[tuple[float, float]]) -> list[tuple[float, ...]]:
    return [(*start, *end) for start, end in pairwise(points)]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Those that no other beats in both, from the highest first coordinate down."""
    front: list[tuple[float, float]] = []
    for point in sorted(points, reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front


def accuracy_against_speed(shown: list[Entry]) -> dict[str, Any] | None:
    """Each interval is that of the difference from the reference, drawn about the row's own figure."""
    shown = [each for each in shown if each.row.images_per_s]
    measure = "top1" if all(each.row.top1 is not None for each in shown) else "agreement"
    if not (shown := [each for each in shown if getattr(each.row, measure) is not None]):
        return None
    xs, ys = [], []
    for row in (each.row for each in shown):
        speed, value, compared = row.images_per_s or 0, 100 * getattr(row, measure), row.comparison or {}
        ratios = (row.speedup or {}).get("interval") or ()
        xs.append([speed, *(speed * each / (row.speedup or {})["ratio"] for each in ratios)])
        ends = compared.get("interval") or () if measure == "top1" else ()
        ys.append([value, *(min(max(value + 100 * (end - compared["top1_change"]), 0), 100) for end in ends)])
    result = shown[0].result
    reference = result.row(result.reference)
    floor = (
        [100 * result.keep_accuracy * reference.top1]
        if reference and reference.top1 and measure == "top1"
        else []
    )
    across = Axis.over((value for each in xs for value in each), is_log=True)
    up = Axis.over([*(value for each in ys for value in each), *floor], least_span=1)
    fit = [(x[0], y[0]) for each, x, y in zip(shown, xs, ys, strict=True) if each.row.verdict != "lost"]
    front = pareto_front(fit)
    marks: list[dict[str, Any]] = []
    for each, x, y in zip(shown, xs, ys, strict=True):
        at_x, at_y = list(map(across.at, x)), list(map(up.at, y))
        # A number that would cover another moves up its own whisker.
        height = at_y[0]
        while any(
            abs(m["x"][0] - at_x[0]) < _BADGE[0] and abs(m["height"] - height) < _BADGE[1] for m in marks
        ):
            height += _BADGE[1] / 4
        marks.append(
            {"entry": each, "x": at_x, "y": at_y, "height": height, "is_on_front": (x[0], y[0]) in front}
        )
    return {
        "x_title": "images per second, engine alone",
        "y_title": "top-1, %" if measure == "top1" else "labels equal to the reference's, %",
        "x_ticks": across.ticks(),
        "y_ticks": up.ticks(most=100.001),
        "floor": up.at(floor[0]) if floor else None,
        "lines": [("front", _segments([(across.at(x), up.at(y)) for x, y in front]))],
        "marks": marks,
    }


def latencies(shown: list[Entry]) -> dict[str, Any] | None:
    timed = [(each, each.row.latency_samples_ms, each.row.latency_ms) for each in shown]
    whole = [(each, samples, marks) for each, samples, marks in timed if samples and marks]
    if not whole:
        return None
    axis = Axis.over((value for _, samples, _ in whole for value in samples), is_log=True)
    strips = [
        {
            "entry": each,
            # Spread by the golden ratio, so that equal times do not hide one another.
            "dots": [(axis.at(value), round(20 + 60 * (n * 0.618 % 1))) for n, value in enumerate(samples)],
            "median": axis.at(marks["p50"]),
            "text": ", ".join(f"{name} {formatting.figure(value)}" for name, value in marks.items()),
        }
        for each, samples, marks in whole
    ]
    return {"ticks": axis.ticks(), "strips": strips}


def throughput_by_batch(shown: list[Entry]) -> list[dict[str, Any]]:
    timed = [each for each in shown if each.row.images_per_s]
    most = max((each.row.images_per_s or 0 for each in timed), default=1)
    groups: dict[str, list[dict[str, Any]]] = {}
    for each in sorted(timed, key=lambda each: each.row.batch_size):
        bar = {"entry": each, "width": round(100 * (each.row.images_per_s or 0) / most, 2)}
        groups.setdefault(each.row.name, []).append(bar)
    return [{"name": name, "bars": bars} for name, bars in groups.items()]


def time_shares(shown: list[Entry]) -> list[dict[str, Any]]:
    found = []
    for each in (each for each in shown if each.row.fed_images_per_s and each.row.images_per_s):
        total = 1000 / (each.row.fed_images_per_s or 1)
        engine = min((each.row.fed_images_per_s or 0) / (each.row.images_per_s or 1), 1)
        waiting = min(each.row.feed_wait_share or 0, 1 - engine)
        shares = [round(100 * share, 1) for share in (engine, waiting, 1 - engine - waiting)]
        found.append({"entry": each, "ms": formatting.figure(total), "shares": shares})
    return found


def curves(history: list[dict[str, Any]], measure: str) -> dict[str, Any]:
    epochs, scale = (
        [*history[: -1 : math.ceil(len(history) / _MOST_EPOCHS)], history[-1]],
        100 if measure == "top1" else 1,
    )
    series = {
        kind: [(e["epoch"], scale * e[f"{kind}_{measure}"]) for e in epochs] for kind in ("train", "val")
    }
    across = Axis.over((each["epoch"] for each in epochs), least_span=5)
    up = Axis.over((value for points in series.values() for _, value in points), least_span=0.01 * scale)
    placed = {kind: [(across.at(x), up.at(y)) for x, y in points] for kind, points in series.items()}
    return {
        "x_title": "epoch",
        "y_title": "top-1, %" if measure == "top1" else "loss",
        "x_ticks": [tick for tick in across.ticks() if not tick[1].startswith("-")],
        "y_ticks": up.ticks(most=100.001 if measure == "top1" else math.inf),
        "lines": [
            (kind, _segments(points * (2 if len(points) == 1 else 1))) for kind, points in placed.items()
        ],
    }
