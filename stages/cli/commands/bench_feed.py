"""`pipe bench-feed`."""

from dataclasses import asdict
from pathlib import Path

from pipeline.formatting import figure, times
from stages import bench_feed
from stages.cli.common_options import SAVE, require_writable
from stages.cli.tables import Column
from stages.cli.terminal import Terminal
from stages.cli.timing_output import print_rows, save_and_print_heading
from stages.common.declarations import OptionValues, options_of
from stages.common.options import DataOptions

_DATA = options_of(DataOptions).without("split", "feed", "skip_unknown")
OPTIONS = _DATA | options_of(bench_feed.FeedTrials) | SAVE


def command(terminal: Terminal, values: OptionValues) -> None:
    """Time a training pass and a test pass of each feed, against PyTorch's DataLoader.

    Example: pipe bench-feed --data cifar10 --workers 4
    """
    trials = values.build(bench_feed.FeedTrials)
    require_writable(values)
    speed = bench_feed.bench_feed(values.only(_DATA).build(DataOptions), trials)
    _print_speed(terminal, speed, values[SAVE])
    if speed.error:
        raise speed.error


def _print_speed(terminal: Terminal, speed: bench_feed.FeedSpeed, save: Path | None) -> None:
    fields = {"workload": speed.workload, "rows": [asdict(row) for row in speed.rows]}
    save_and_print_heading(terminal, fields, save)
    columns = [Column(">set-up\ns", lambda row: figure(row.setup_s))]
    for pass_name in bench_feed.PASSES:
        columns += _pass_columns(pass_name)
    measured = [row for row in speed.rows if row.status == "ok"]
    print_rows(terminal, [Column("feed", lambda row: row.id)], columns, measured)
    for row in speed.rows:
        if row.status != "ok":
            terminal.say(f"{row.status.capitalize()} {row.id}: {row.reason}", "yellow")


def _pass_columns(pass_name: str) -> list[Column]:
    return [
        Column(f">{pass_name}\nimg/s", lambda row: figure(row.images_per_s[pass_name])),
        Column(">speed-up", lambda row: times(row.speedup[pass_name] if row.speedup else None)),
    ]
