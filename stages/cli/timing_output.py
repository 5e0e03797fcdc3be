"""The output that bench-train, bench-feed and profile share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pipeline.bundle.manifest import now
from pipeline.files import to_json
from pipeline.results import records
from pipeline.system import environment
from stages.cli import tables
from stages.cli.tables import Column
from stages.cli.terminal import Terminal, short
from stages.common import outputs

if TYPE_CHECKING:
    from stages.cli.document import Document


def save_and_print_heading(terminal: Terminal, fields: dict[str, Any], save: Path | None) -> None:
    """Add `fields` to the JSON document, save it if asked, and print a line about the workload."""
    terminal.fields |= {"created": now(), "environment": environment.describe()}
    terminal.fields.update(cast("Document", fields))
    if save:
        outputs.write_text(save, to_json(records.document(terminal.command) | dict(terminal.fields)))
    terminal.say()
    terminal.say(_describe(fields["workload"]), "bold")


def print_rows(terminal: Terminal, key_columns: list[Column], columns: list[Column], rows: list[Any]) -> None:
    """Print a table without its empty columns. If it has to be split, each part repeats `key_columns`."""
    for table in tables.fitted(
        rows, key_columns, key_columns, [tables.with_values(columns, rows)], terminal.width
    ):
        terminal.show(table)
        terminal.say()


def _describe(workload: dict[str, Any]) -> str:
    parts = []
    if workload.get("architecture"):
        parts.append(workload["architecture"])
    if workload.get("data"):
        parts.append(short(workload["data"]))
    if workload.get("images"):
        counts = [f"{count:,} {split}" for split, count in workload["images"].items()]
        parts.append(f"{' and '.join(counts)} images")
    parts.append(f"batch {workload['batch_size']} of {'x'.join(map(str, workload['size']))}")
    runtime = (workload.get("engine"), workload.get("precision"), "on", workload["device"])
    parts.append(" ".join(word for word in runtime if word))
    if workload.get("ranks", 1) > 1:
        parts.append(f"{workload['ranks']} ranks")
    if "workers" in workload:
        parts.append(f"{workload['workers']} workers")
    if workload.get("forward_only"):
        parts.append("forward only")
    return ", ".join(parts)
