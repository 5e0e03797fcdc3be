"""`pipe audit`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, cast

from stages.audit.options import AuditOptions
from stages.cli import tables
from stages.cli.terminal import Terminal, plain, short
from stages.common.declarations import OptionValues, options_of

if TYPE_CHECKING:
    from stages.cli.document import Document

_MAX_SHOWN = 10

OPTIONS = options_of(AuditOptions)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Find duplicates, data leakage and labels that may be wrong.

    It needs no trained model, and changes none of your files.

    Example: pipe audit --data photos --save audit.csv
    """
    options = values.build(AuditOptions)
    from stages.audit.stage import audit

    findings = audit(options)
    terminal.fields.update(cast("Document", asdict(findings)))

    if findings.suspected_labels:
        table = tables.new(">score", "label", "looks like", "")
        for suspect in findings.suspected_labels[:_MAX_SHOWN]:
            cells = (suspect.label, suspect.suggested, short(suspect.image))
            table.add_row(f"{suspect.score:.2f}", *map(plain, cells))
        terminal.say()
        terminal.say("The most suspect labels", "bold")
        terminal.show(table)
    terminal.say()
    terminal.say(f"{findings.images:,} images of {short(findings.source)}", "bold")
    for sentence in findings.summary():
        terminal.say(sentence)
    terminal.say(f"The pictures are in {short(findings.page)}, and the whole list in {short(findings.csv)}.")
