"""What bench-train, bench-feed and profile found, as tables and as fields of the JSON document."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.bundle.manifest import now
from pipeline.files import write_json
from pipeline.formatting import figure, times
from pipeline.results import records
from pipeline.system import environment
from stages.bench_feed import PASSES, FeedSpeed
from stages.bench_train import TrainingSpeed
from stages.cli import tables
from stages.cli.tables import Column
from stages.cli.terminal import Terminal, plain, short
from stages.profile import Profiled


def training(terminal: Terminal, found: TrainingSpeed, save: Path | None) -> None:
    _begin(terminal, asdict(found), save)
    phases = [
        Column(f">{name}\nms", lambda row, name=name: figure(row.phases_ms[name] or None))  # type: ignore[misc]
        for name in found.rows[0].phases_ms
    ]
    columns = [
        Column(">img/s", lambda row: figure(row.images_per_s)),
        Column(">step\nms", lambda row: figure(row.step_ms)),
        *phases,
        Column(">steps", lambda row: f"{row.steps:,}"),
        Column(">test\nimg/s", lambda row: figure(row.test_images_per_s)),
        Column(">speed-up\n[95%]", lambda row: times(row.speedup)),
    ]
    names = [Column("feed", lambda row: row.feed), Column("layout", lambda row: row.layout)]
    _show(terminal, names, columns, found.rows)
    terminal.say(found.sentence, "bold")


def feeds(terminal: Terminal, found: FeedSpeed, save: Path | None) -> None:
    _begin(terminal, {"workload": found.workload, "rows": list(map(asdict, found.rows))}, save)
    columns = [Column(">set-up\ns", lambda row: figure(row.setup_s))]
    for name in PASSES:
        columns += [
            Column(f">{name}\nimg/s", lambda row, name=name: figure(row.images_per_s[name])),  # type: ignore[misc]
            Column(">speed-up", lambda row, name=name: times(row.speedup and row.speedup[name])),  # type: ignore[misc]
        ]
    _show(
        terminal,
        [Column("feed", lambda row: row.id)],
        columns,
        [row for row in found.rows if row.status == "ok"],
    )
    for row in (row for row in found.rows if row.status != "ok"):
        terminal.say(f"{row.status.capitalize()} {row.id}: {row.reason}", "yellow")


def profile(terminal: Terminal, found: Profiled, top: int, save: Path | None) -> None:
    _begin(terminal, asdict(found), save)
    total, shown = sum(each.ms for each in found.operators), found.operators[:top]
    columns = [
        Column(">ms", lambda each: figure(each.ms)),
        Column(">share", lambda each: f"{each.ms / total:.1%}" if total else None),
        Column(">calls", lambda each: f"{each.calls:g}"),
        Column(">MB", lambda each: figure(each.memory_mb or None)),
        Column("input shapes", lambda each: each.shapes),
    ]
    _show(
        terminal,
        [Column("layer", lambda each: each.layer), Column("operator", lambda each: each.kind)],
        columns,
        shown,
    )
    for each in (each for each in shown if each.stack):
        terminal.say(f"{each.layer} {each.kind}")
        terminal.say("  " + " < ".join(each.stack or ()), "dim")
    if found.functions:
        table = tables.new(">own ms", ">total ms", ">calls", "")
        for function in found.functions[:top]:
            table.add_row(
                figure(function.own_ms),
                figure(function.total_ms),
                f"{function.calls:,.1f}",
                plain(function.name),
            )
        terminal.show(table)
        terminal.say(f"Python's own figures are in {short(str(found.python_stats))}", "dim")
    summed = f", and its {len(found.operators):,} operators {figure(total)} ms while profiled" * bool(shown)
    terminal.say(f"One run takes {figure(found.run_ms)} ms{summed}.", "bold")
    if found.trace:
        terminal.say(f"Open {short(found.trace)} in ui.perfetto.dev or chrome://tracing.", "dim")


def _begin(terminal: Terminal, fields: dict[str, Any], save: Path | None) -> None:
    terminal.fields |= {"created": now(), "environment": environment.describe()} | fields
    if save:
        write_json(save, records.document(terminal.command, **terminal.fields))
    terminal.say()
    terminal.say(_heading(fields["workload"]), "bold")


def _heading(workload: dict[str, Any]) -> str:
    counts = workload.get("images")
    parts = (
        workload.get("architecture"),
        workload.get("data") and short(workload["data"]),
        counts and " and ".join(f"{count:,} {name}" for name, count in counts.items()) + " images",
        f"batch {workload['batch_size']} of {'x'.join(map(str, workload['size']))}",
        " ".join(filter(None, (workload.get("engine"), workload.get("precision"), "on", workload["device"]))),
        workload.get("ranks", 1) > 1 and f"{workload['ranks']} ranks",
        "workers" in workload and f"{workload['workers']} workers",
        workload.get("forward_only") and "forward only",
    )
    return ", ".join(str(part) for part in parts if part)


def _show(terminal: Terminal, names: list[Column], columns: list[Column], rows: list[Any]) -> None:
    for table in tables.fitted(rows, names, names, [tables.filled(columns, rows)], terminal.width):
        terminal.show(table)
        terminal.say()
