"""Tables that fit the terminal without ever cutting a number short."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from pipeline.formatting import figure, percent, size, times
from pipeline.results.cells import p_value, places, top1_change
from pipeline.results.records import Row
from stages.cli.terminal import plain

_GAP = 2


class Column(NamedTuple):
    header: str
    """A leading > aligns the column to the right."""
    cell: Callable[[Any], str | None]


def new(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _GAP - 1))
    for header in headers:
        justify = header.startswith(">")
        table.add_column(
            header.removeprefix(">"),
            justify="right" if justify else "left",
            no_wrap=bool(header),
            overflow="fold",
        )
    return table


def _latency(percentile: str) -> Column:
    return Column(
        f">{percentile}\nms", lambda row: figure(row.latency_ms[percentile]) if row.latency_ms else None
    )


_NAMES = [
    Column("engine", lambda row: row.engine),
    Column("device", lambda row: row.device),
    Column("precision", lambda row: row.precision),
]
# Columns where they differ between rows, and else part of the heading.
_SETTINGS = [
    Column(">batch", lambda row: str(row.batch_size)),
    Column("feed", lambda row: row.feed),
    Column(">threads", lambda row: str(row.options["threads"]) if "threads" in row.options else None),
    Column(">streams", lambda row: str(row.options["streams"])),
    Column("input", lambda row: row.options["input_type"]),
    Column("graphs", lambda row: {True: "on", False: "off"}.get(row.options.get("cuda_graphs", ""))),
    Column("tuned", lambda row: row.objective or ""),
]
_PLAIN = ("streams 1", "input float32")
_ACCURACY = [
    Column(">top-1", lambda row: percent(row.top1)),
    Column(">top-5", lambda row: percent(row.top5) or (None if row.top1 is None else "n/a")),
    Column(">balanced\ntop-1", lambda row: percent(row.balanced_top1)),
    Column(">loss", lambda row: None if row.loss is None else f"{row.loss:.3f}"),
    Column(">agrees\nw/ ref.", lambda row: percent(row.agreement)),
]
_AGAINST_REFERENCE = [
    Column("verdict", lambda row: row.verdict),
    Column(">top-1 change\npoints [95%]", top1_change),
    Column(">McNemar\np", p_value),
    Column(
        ">labels\nchanged", lambda row: f"{row.comparison['labels_changed']:,}" if row.comparison else None
    ),
    Column(">engine speed-up\n[95%]", lambda row: times(row.speedup)),
]
_COST = [
    *map(_latency, ("p50", "p90", "p99")),
    Column(">engine\nimg/s", lambda row: figure(row.images_per_s)),
    Column(">fed\nimg/s", lambda row: figure(row.fed_images_per_s)),
    Column(">peak\nMB", lambda row: figure(row.peak_memory_mb) if row.latency_ms else None),
    Column(">file", lambda row: size(row.artifact["bytes"]) if row.artifact else None),
]
_ON_THE_GPU = [
    Column(f">{header}", lambda row, part=part, key=key: figure((getattr(row, part) or {}).get(key)))  # type: ignore[misc]
    for header, part, key in (
        ("copy in\nms", "copy_ms", "host_to_device"),
        ("copy out\nms", "copy_ms", "device_to_host"),
        ("GPU\nMB", "gpu", "memory_mb"),
        ("clock\nMHz", "gpu", "sm_clock_mhz"),
        ("power\nW", "gpu", "power_w"),
    )
]


def _varies(column: Column, rows: list[Row]) -> bool:
    return len(set(map(column.cell, rows)) - {None}) > 1


def shared_settings(rows: list[Row]) -> list[str]:
    constant = ((column, next(filter(None, map(column.cell, rows)), None)) for column in _SETTINGS)
    shared = [f"{c.header.lstrip('>')} {value}" for c, value in constant if value and not _varies(c, rows)]
    return [each for each in shared if each not in _PLAIN]


def of_trials(trials: list[dict[str, Any]], chosen: str) -> Table:
    measures = {">fed img/s": "fed_images_per_s", ">p50 ms": "p50_ms"}
    shown = {header: key for header, key in measures.items() if any(trial[key] for trial in trials)}
    table = new("setting", *shown, "")
    for trial in trials:
        remark = plain("chosen", "bold") if trial["id"] == chosen else plain(trial["reason"] or "")
        table.add_row(trial["id"], *(figure(trial[key]) or "-" for key in shown.values()), remark)
    return table


def of_rows(rows: list[Row], width: int) -> list[Table]:
    """The figures, and then how they compare."""
    names = _NAMES + [column for column in _SETTINGS if _varies(column, rows)]
    ranks = dict(zip(map(id, rows), places(rows), strict=True))
    against = (
        [*_AGAINST_REFERENCE, Column("speed\nrank", lambda row: ranks[id(row)])] if len(rows) > 1 else []
    )
    accuracy, cost, gpu, against = (filled(part, rows) for part in (_ACCURACY, _COST, _ON_THE_GPU, against))
    names_again = [column for column in names if _varies(column, rows)] or names[:1]
    if _width_of(names_again, rows) > width // 2:  # which would leave room for hardly a figure
        numbers = {id(row): str(number) for number, row in enumerate(rows, start=1)}
        number = Column("#", lambda row: numbers[id(row)])
        names, names_again = (
            [number, *names],
            [number, *(column for column in _NAMES if _varies(column, rows))],
        )
    fits = _width_of(names + accuracy + cost, rows) <= width or len(cost) < 2
    groups = [accuracy + cost, gpu, against] if fits else [accuracy, cost, gpu, against]
    return fitted(rows, names, names_again, groups, width)


def filled(columns: list[Column], rows: list[Any]) -> list[Column]:
    return [column for column in columns if any(map(column.cell, rows))]


def fitted(
    rows: list[Any], names: list[Column], names_again: list[Column], groups: list[list[Column]], width: int
) -> list[Table]:
    """A table for each group. A wide one is split into parts that each name the rows."""
    parts: list[list[Column]] = []
    for group in groups:
        for column in group:
            if column is group[0] or _width_of([*parts[-1], column], rows) > width:
                parts.append(list(names_again if parts else names))
                if len(parts) == 1 and names != names_again and _width_of([*names, column], rows) > width:
                    parts.append(list(names_again))
            parts[-1].append(column)
    made = [new(*(column.header for column in columns)) for columns in parts]
    for table, columns in zip(made, parts, strict=True):
        for row in rows:
            table.add_row(*(plain(column.cell(row) or "-") for column in columns))
    return made


def _width_of(columns: list[Column], rows: list[Any]) -> int:
    texts = ([*c.header.lstrip(">").split("\n"), *(c.cell(row) or "-" for row in rows)] for c in columns)
    return sum(max(map(len, lines)) + _GAP for lines in texts) - _GAP
