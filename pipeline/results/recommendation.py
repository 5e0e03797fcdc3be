"""Which file to ship, for latency and for throughput, in one sentence."""

from pathlib import Path, PureWindowsPath
from typing import Any

from pipeline import formatting
from pipeline.measure.budget import DEFAULT_BUDGET
from pipeline.results import verdict
from pipeline.results.records import Result, Row
from pipeline.results.tuning import LATENCY, THROUGHPUT

_ENGINE, _FED = "images_per_s", "fed_images_per_s"
_CHANGES_PER_LOSS = 10  # most labels that change were wrong before too, but hardly more than nine in ten


def recommend(result: Result) -> dict[str, Any] | None:
    """None if nothing was timed."""
    if not (timed := [row for row in result.ran if row.rounds]):
        return None
    if not (fit := [row for row in timed if may_ship(result, row)]):
        return {
            "sentence": "Ship none of these: no row is shown to keep the accuracy.",
            "latency": None,
            "throughput": None,
        }
    quickest, fastest, kind = (
        best_for(LATENCY, result, fit),
        best_for(THROUGHPUT, result, fit),
        throughput_of(fit),
    )
    latency, throughput = (
        _pick(quickest, quickest.speedup),
        _pick(fastest, fastest.fed_speedup or fastest.speedup),
    )
    streams = quickest.options["streams"]
    alone = f"{_speed(result, quickest, quickest.speedup)} at batch {quickest.batch_size}"
    alone += f" on {streams} streams" * (streams > 1)
    fed = _speed(result, fastest, throughput["speedup"]) + " from files to labels" * (kind == _FED)
    sentence = f"Ship {_what(result, quickest)} for "
    if quickest is fastest:
        both = f"{alone}; {fed}" if kind == _FED and quickest.id != result.reference else alone
        sentence += f"both latency and throughput ({both}; {_accuracy(result, fastest)})."
    else:
        sentence += (
            f"latency ({alone}; {_accuracy(result, quickest)}), and "
            f"{_what(result, fastest)} for throughput ({fed}; {_accuracy(result, fastest)})."
        )
    return {"sentence": sentence, "latency": latency, "throughput": throughput}


def best_for(objective: str, result: Result, fit: list[Row]) -> Row:
    if objective == THROUGHPUT:
        return _best(fit, throughput_of(fit))
    # The latency of a larger batch, or of one stream among several, is not that of a request.
    contenders = [row for row in fit if not result.is_plain(row)] or fit
    streams, size = min((row.options["streams"], row.batch_size) for row in contenders)
    return _best([r for r in fit if r.options["streams"] <= streams and r.batch_size == size], _ENGINE)


def throughput_of(rows: list[Row]) -> str:
    """The field that ranks these rows by throughput."""
    return _FED if all(row.fed_images_per_s for row in rows) else _ENGINE


def may_ship(result: Result, row: Row) -> bool:
    if row.verdict != "undecided":
        return row.verdict == "kept"
    # Where the scored images cannot tell, the judging images may have, or the labels that changed.
    is_real = row.fed_images_per_s is not None
    strays = (
        is_real
        and row.top1 is None
        and 1 - (row.agreement or 0) > _CHANGES_PER_LOSS * (1 - result.keep_accuracy)
    )
    return not (result.strict or strays or row.options.get("budget") == "missed")


def file_of(result: Result, row: Row) -> str:
    """Within the bundle, whichever system wrote the result."""
    assert row.artifact
    path, bundle = PureWindowsPath(row.artifact["path"]), PureWindowsPath(result.bundle)
    return path.relative_to(bundle).as_posix() if path.is_relative_to(bundle) else Path(path).name


def _best(rows: list[Row], kind: str) -> Row:
    """The fastest; or of those that are tied with it, the fastest that is known to keep the accuracy."""
    ranked = sorted(rows, key=lambda row: getattr(row, kind), reverse=True)
    close = (row for row in ranked if getattr(row, kind) > 0.9 * getattr(ranked[0], kind))
    return next(
        (row for row in close if row.verdict == "kept" and verdict.are_tied(row, ranked[0], kind)), ranked[0]
    )


def _pick(row: Row, speedup: dict[str, Any] | None) -> dict[str, Any]:
    assert row.artifact
    return {
        "row": row.id,
        "path": row.artifact["path"],
        "speedup": speedup,
        "top1": row.top1,
        "verdict": row.verdict,
    }


def _what(result: Result, row: Row) -> str:
    is_named_by_file = row.precision == "fp32" or row.precision in file_of(result, row)
    narrowed = "" if is_named_by_file else f" in {row.precision}"
    on_gpu = f" on {row.device}" * (row.device != "cpu")
    return f"{file_of(result, row)} with {row.engine}{narrowed}{on_gpu}{' as tuned' * row.tuned}"


def _speed(result: Result, row: Row, speedup: dict[str, Any] | None) -> str:
    if speedup is None:
        return "no reference to set its speed against"
    baseline = result.row(speedup["against"])
    whose = "fp32's" if baseline and baseline.engine == "ort" else "PyTorch's"
    if baseline is row:
        return f"{whose} own speed"
    per_image = " per image" * bool(
        baseline and baseline.batch_size != row.batch_size and speedup is row.speedup
    )
    return f"{formatting.times(speedup)} {whose} speed{per_image}"


def _accuracy(result: Result, row: Row) -> str:
    reference = result.row(result.reference)
    if row.top1 is None or reference is None:
        return "accuracy not measured" + f", {row.agreement or 0:.1%} the same labels" * (
            row is not reference
        )
    if row is reference:
        return f"top-1 {row.top1:.2%}"
    is_usual = result.keep_accuracy == DEFAULT_BUDGET
    standing = "accuracy kept" if is_usual else f"{100 * result.keep_accuracy:g}% of it kept"
    if row.verdict == "undecided":
        needed = (row.comparison or {}).get("images_to_decide")
        standing = f"undecided on {row.images:,} images" + f", about {needed or 0:,} would decide" * bool(
            needed
        )
    return f"top-1 {row.top1:.2%} against {reference.top1:.2%}, {standing}"
