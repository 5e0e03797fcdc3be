"""`pipe summary`."""

from dataclasses import asdict
from pathlib import Path

from pipeline.bundle import workspace
from stages import summary
from stages.cli import tables
from stages.cli.common_options import BUNDLE, argument, only_bundle
from stages.cli.terminal import Terminal, plain
from stages.common.declarations import OptionSet, OptionValues, options_of
from stages.common.option_kinds import LOCATION

MODEL = argument(LOCATION, "MODEL", "A bundle, a checkpoint or an architecture.")
OPTIONS = OptionSet(MODEL, BUNDLE) | options_of(summary.SummaryOptions)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Print a model's layers, shapes, parameters and multiply-adds.

    Example: pipe summary resnet50 --size 160
    """
    source = values[MODEL]
    if values[BUNDLE]:
        path = only_bundle(Path(source) if source else None, values[BUNDLE])
        source = str(terminal.about(workspace.open_bundle(path)).path)
    _print_summary(terminal, summary.summary(source, values.build(summary.SummaryOptions)))


def _print_summary(terminal: Terminal, model: summary.Summary) -> None:
    terminal.fields |= {
        "architecture": model.architecture.name,
        "preprocess": asdict(model.preprocess),
        "layers": [asdict(layer) for layer in model.layers],
        "parameters": model.parameters,
        "multiply_adds": model.multiply_adds,
    }
    table = tables.new(">block", "layer", "kind", "output", ">parameters", ">multiply-adds")
    for layer in model.layers:
        table.add_row(
            str(layer.block or ""),
            plain(layer.name or "(model)"),
            layer.kind,
            "x".join(map(str, layer.shape or ())),
            f"{layer.parameters:,}" if layer.parameters else "",
            f"{layer.multiply_adds:,}" if layer.multiply_adds else "",
        )
    terminal.show(table)
    terminal.say()
    terminal.say(f"{model.architecture.name}, {model.architecture.classes:,} classes.", "bold")
    size = "x".join(map(str, model.preprocess.size))
    terminal.say(
        f"{model.parameters:,} parameters, and {model.multiply_adds:,} multiply-adds for one image of {size}."
    )
