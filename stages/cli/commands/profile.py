"""`pipe profile`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from pipeline.errors import require_range
from pipeline.formatting import figure
from stages import profile
from stages.cli import tables
from stages.cli.common_options import (
    BUNDLE_OPTIONS,
    SAVE,
    bundle_path,
    open_bundle,
    open_context,
    require_writable,
)
from stages.cli.tables import Column
from stages.cli.terminal import Terminal, plain, short
from stages.cli.timing_output import print_rows, save_and_print_heading
from stages.common.column_options import COLUMNS
from stages.common.declarations import Group, Option, OptionValues, options_of
from stages.common.option_kinds import INTEGER
from stages.common.options import BuildOptions, DataOptions, RunOptions
from stages.profile import Profiled
from stages.profile.options import TRAIN, TRAINING_ONLY, training_to_profile

TOP = Option(INTEGER, "How many operators to print.", Group.OUTPUT, "top", default=20)
TRACE = options_of(profile.ProfileOptions)["trace"]
OPTIONS = (
    BUNDLE_OPTIONS
    | options_of(RunOptions).with_single_values().hiding("cuda_graphs")
    | options_of(DataOptions).only("data", *COLUMNS, "feed").with_single_values()
    | TRAIN
    | TRAINING_ONLY.varying(*TRAINING_ONLY.names, group=Group.TRAINING)
    | options_of(profile.ProfileOptions)
    | options_of(BuildOptions).all_hidden()
    | TOP
    | SAVE
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Show the time and memory of each operator, in inference or in a training step.

    Example: pipe profile --engine ort --precision int8 --shapes
    """
    options = values.build(profile.ProfileOptions)
    require_range("--top", values[TOP], 1)
    require_writable(values)
    require_writable(values, TRACE)
    training = training_to_profile(
        values,
        names_bundle=bundle_path(values) is not None,
        open_bundle=partial(open_bundle, terminal, values),
    )
    if training:
        profiled = profile.profile_training(training, options)
    else:
        config = values.build(RunOptions).config()
        profiled = profile.profile_inference(open_context(terminal, values), config, options)
    if profiled:  # under torchrun, only rank 0 has it
        _print_profile(terminal, profiled, values[TOP], values[SAVE])


def _print_profile(terminal: Terminal, profiled: Profiled, top: int, save: Path | None) -> None:
    save_and_print_heading(terminal, asdict(profiled), save)
    total_ms = sum(operator.ms for operator in profiled.operators)
    _print_operators(terminal, profiled, top, total_ms)
    if profiled.functions:
        _print_functions(terminal, profiled, top)
    summary = f"One run takes {figure(profiled.run_ms)} ms."
    if profiled.operators:
        summary += (
            f" Under the profiler, its {len(profiled.operators):,} operators take {figure(total_ms)} ms."
        )
    terminal.say(summary, "bold")
    if profiled.trace:
        terminal.say(f"Open {short(profiled.trace)} in ui.perfetto.dev or chrome://tracing.", "dim")


def _print_operators(terminal: Terminal, profiled: Profiled, top: int, total_ms: float) -> None:
    operators = profiled.operators[:top]
    key_columns = [Column("layer", lambda op: op.layer), Column("operator", lambda op: op.kind)]
    columns = [
        Column(">ms", lambda op: figure(op.ms)),
        Column(">share", lambda op: f"{op.ms / total_ms:.1%}" if total_ms else None),
        Column(">calls", lambda op: f"{op.calls:g}"),
        Column(">MB", lambda op: figure(op.memory_mb or None)),
        Column("input shapes", lambda op: op.shapes),
    ]
    print_rows(terminal, key_columns, columns, operators)
    for operator in operators:
        if operator.stack:
            terminal.say(f"{operator.layer} {operator.kind}")
            terminal.say("  " + " < ".join(operator.stack), "dim")


def _print_functions(terminal: Terminal, profiled: Profiled, top: int) -> None:
    table = tables.new(">own ms", ">total ms", ">calls", "")
    for function in (profiled.functions or [])[:top]:
        table.add_row(
            figure(function.own_ms), figure(function.total_ms), f"{function.calls:,.1f}", plain(function.name)
        )
    terminal.show(table)
    terminal.say(f"The cProfile statistics are in {short(str(profiled.python_stats))}", "dim")
