"""`pipe report`."""

from pipeline.files import matching
from pipeline.results.result_files import open_result
from stages import report
from stages.cli.common_options import BUNDLE, SAVE, argument, require_writable
from stages.cli.terminal import Terminal, short
from stages.common.declarations import Group, Option, OptionSet, OptionValues
from stages.common.option_kinds import WORD, FilePaths

RESULTS = argument(FilePaths(), "RESULT...", "Result files, or bundles for their newest results.", default=())
FORMAT = Option(
    WORD,
    "The output format.",
    Group.OUTPUT,
    "format",
    choices=report.FORMATS,
    shown_default=f"from --save's suffix, or else {report.HTML}",
)
OPTIONS = OptionSet(
    RESULTS,
    BUNDLE,
    FORMAT,
    SAVE.variant(help="The file to write. Without it, html goes into the bundle, and md or csv is printed."),
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Write results as one HTML page, or as a table.

    Example: pipe report cuda.json directml.json --save report.html
    """
    save = values[SAVE]
    output_format = report.format_for(values[FORMAT], save)
    paths = list(matching(values[RESULTS]))
    if values[BUNDLE]:
        paths.append(values[BUNDLE])
    require_writable(values)
    results = [open_result(path) for path in paths] or [open_result(None)]

    terminal.fields["results"] = [str(stored.path.absolute()) for stored in results]
    if save or output_format == report.HTML:
        written = report.write(results, output_format, save)
        terminal.fields["report"] = str(written.absolute())
        terminal.say(f"The report is {short(written)}")
    else:
        table = report.render(results, output_format)
        terminal.fields["table"] = table
        terminal.write(table)
