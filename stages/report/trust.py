"""The report's two charts of confidence: reliability, and accuracy against coverage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.measure import reliability
from pipeline.results.records import Result, Row
from stages.report.charts import MAX_PERCENT, ChartAxis, Point, segments


def is_of_same_data(result: Result, threshold: dict[str, Any]) -> bool:
    """Whether the threshold was checked on the data that this result is of."""
    return bool(threshold["test_data"] == [result.data["source"], result.data["split"]])


def charts(result: Result, row: Row, threshold: dict[str, Any] | None) -> dict[str, Any] | None:
    """Draw what `pipe threshold` measured on this data, or else this row's own confidences."""
    if threshold and is_of_same_data(result, threshold):
        curves = threshold["curves"]
        chosen = (threshold["coverage"], threshold["accuracy"]) if threshold["accuracy"] is not None else None
        return {
            "threshold": threshold,
            "reliability": _reliability(curves["reliability"], curves["before"]),
            "coverage": _coverage(curves["coverage"], chosen, threshold["min_accuracy"]),
        }
    is_right = result.marks(row)
    if is_right is None or not row.confidences:
        return None
    confidences = np.array(row.confidences)
    return {
        "reliability": _reliability(reliability.by_confidence(confidences, is_right), uncalibrated=[]),
        "coverage": _coverage(reliability.by_coverage(confidences, is_right, len(is_right)), None, None),
    }


def _in_percent(points: Sequence[Point]) -> list[Point]:
    return [(100 * x, 100 * y) for x, y in points]


def _reliability(calibrated: Sequence[Point], uncalibrated: Sequence[Point]) -> dict[str, Any]:
    points = _in_percent(calibrated)
    before = _in_percent(uncalibrated)
    lowest = min(value for point in (*points, *before) for value in point)
    axis = ChartAxis.over([lowest, 100], min_span=1)
    series = {"ideal": [(lowest, lowest), (100.0, 100.0)], "train": before, "val": points}
    return _chart("confidence, %", "accuracy, %", axis, axis, series, dots=points)


def _coverage(curve: Sequence[Point], chosen: Point | None, min_accuracy: float | None) -> dict[str, Any]:
    points = _in_percent(curve)
    dots = _in_percent([chosen] if chosen else [])
    promise = [(0.0, 100 * min_accuracy), (100.0, 100 * min_accuracy)] if min_accuracy else []
    y_axis = ChartAxis.over([100, *(y for _, y in (*points, *promise, *dots))], min_span=1)
    series = {"floor": promise, "val": points}
    return _chart("answers accepted, %", "their accuracy, %", ChartAxis.over([0, 100]), y_axis, series, dots)


def _chart(
    x_title: str,
    y_title: str,
    x_axis: ChartAxis,
    y_axis: ChartAxis,
    series: dict[str, list[Point]],
    dots: list[Point],
) -> dict[str, Any]:
    return {
        "x_title": x_title,
        "y_title": y_title,
        "x_ticks": x_axis.ticks(max_value=MAX_PERCENT),
        "y_ticks": y_axis.ticks(max_value=MAX_PERCENT),
        "lines": [(kind, segments(points, x_axis, y_axis)) for kind, points in series.items()],
        "dots": [(x_axis.position(x), y_axis.position(y)) for x, y in dots],
    }
