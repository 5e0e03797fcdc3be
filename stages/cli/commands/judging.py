"""The commands that say what results mean."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.files import matching
from pipeline.results.result_files import open_result
from stages import compare, explain, report
from stages.cli import findings, flags
from stages.cli.flags import BundleFlags, DataFlags, MakeFlags, RunFlags, require_writable
from stages.cli.terminal import Terminal, short
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import one


def explain_command(
    terminal: Terminal, *, bundle: BundleFlags, data: DataFlags, running: RunFlags, make: MakeFlags
) -> None:
    """Find where a row's accuracy went, step by step and layer by layer.

    With no running flag, it takes the worst row of the newest result. --limit defaults to 500.

    Example: pipe explain --engine ort --precision int8 --data photos
    """
    config, data_options = running.one_config(), data.options()
    one("--feed", data_options.feeds)
    context = Context(inputs=Inputs(data_options, make.options()), bundle=bundle.open(terminal))
    findings.explanation(terminal, context.bundle, explain.explain(context, config))


def compare_command(
    terminal: Terminal,
    *,
    base: Annotated[
        Path, typer.Argument(metavar="BASE", help="A result file, or a bundle for its newest result.")
    ],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The same.")],
    max_drop: Annotated[
        str, flags.option("X", "The top-1 that a row may lose. Default: 0.005, or 0.5%.")
    ] = "0.005",
    max_slowdown: Annotated[
        str, flags.option("X", "How much longer it may take. Default: 0.1, or 10%.")
    ] = "0.1",
    strict: Annotated[
        bool, flags.switch("--strict", "Exit 2 if speed or accuracy cannot be compared.")
    ] = False,
) -> None:
    """Set two results side by side, and exit 1 if the new one is worse.

    Example: pipe compare baseline.json artifacts/resnet50 --max-drop 0.2%
    """
    drop, slowdown = flags.share("--max-drop", max_drop, 0.1), flags.share("--max-slowdown", max_slowdown, 2)
    limits, before, after = compare.Limits(drop, slowdown, strict), open_result(base), open_result(new)
    found = compare.compare(before.result, after.result, limits)
    findings.comparison(terminal, before.path, after.path, found)
    if error := found.error():
        raise error


def report_command(
    terminal: Terminal,
    *,
    results: Annotated[
        list[Path] | None,
        typer.Argument(metavar="RESULT...", help="Result files, or bundles for their newest results."),
    ] = None,
    bundle: flags.BundleOption = None,
    format: Annotated[
        str | None, flags.option("FORMAT", "html, md or csv. Default: by --save's suffix.")
    ] = None,
    save: Annotated[
        Path | None, flags.option("FILE", "Default: html goes into the bundle, and a table is printed.")
    ] = None,
) -> None:
    """Write results up as one HTML page, or as a table.

    Example: pipe report cuda.json directml.json --save report.html
    """
    layout, named = report.format_for(format, save), [*matching(results or ()), *([bundle] if bundle else ())]
    require_writable(save)
    found = [open_result(path) for path in named] or [open_result(None)]
    terminal.fields["results"] = [str(each.path.absolute()) for each in found]
    if save or layout == report.HTML:
        written = report.write(found, layout, save)
        terminal.fields["report"] = str(written.absolute())
        terminal.say(f"The report is {short(written)}")
    else:
        terminal.fields["table"] = text = report.render(found, layout)
        terminal.write(text)
