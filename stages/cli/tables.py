"""Tables that fit the terminal without ever cutting a number short."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from pipeline.results import Row
from stages.cli.terminal import plain

_GAP = 2


class Column(NamedTuple):
    header: str
    """A leading > aligns the column to the right."""
    cell: Callable[[Row], str | None]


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


def size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def _percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{fraction:.2%}"


def figure(value: float | None) -> str | None:
    return None if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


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
    Column("tuned", lambda row: row.objective or ""),
]
_PLAIN = ("streams 1", "input float32")
_ACCURACY = [
    Column(">top-1", lambda row: _percent(row.top1)),
    Column(">top-5", lambda row: _percent(row.top5) or (None if row.top1 is None else "n/a")),
    Column(">balanced\ntop-1", lambda row: _percent(row.balanced_top1)),
    Column(">loss", lambda row: None if row.loss is None else f"{row.loss:.3f}"),
    Column(">agrees\nw/ torch", lambda row: _percent(row.agreement)),
]
_COST = [
    *map(_latency, ("p50", "p90", "p99")),
    Column(">engine\nimg/s", lambda row: figure(row.images_per_s)),
    Column(">fed\nimg/s", lambda row: figure(row.fed_images_per_s)),
    Column(">peak\nMB", lambda row: figure(row.peak_memory_mb) if row.latency_ms else None),
    Column(">file", lambda row: size(row.artifact["bytes"]) if row.artifact else None),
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
    """One table, or where that is too wide, several that each name the rows again."""

    def needs(columns: list[Column]) -> int:
        texts = ([*c.header.lstrip(">").split("\n"), *(c.cell(row) or "-" for row in rows)] for c in columns)
        return sum(max(map(len, lines)) + _GAP for lines in texts) - _GAP

    def table(columns: list[Column]) -> Table:
        made = new(*(column.header for column in columns))
        for row in rows:
            made.add_row(*(column.cell(row) or "-" for column in columns))
        return made

    names = _NAMES + [column for column in _SETTINGS if _varies(column, rows)]
    accuracy, cost = ([c for c in part if any(map(c.cell, rows))] for part in (_ACCURACY, _COST))
    if needs(names + accuracy + cost) <= width:
        return [table(names + accuracy + cost)]
    names_again = [column for column in names if _varies(column, rows)] or names[:1]
    parts = [list(names)]
    for column in accuracy + cost:
        starts_speed = column is cost[0] and len(cost) > 1
        if starts_speed or needs([*parts[-1], column]) > width:
            parts.append(list(names_again))
        parts[-1].append(column)
    return list(map(table, parts))
