"""`pipe list`."""

import textwrap
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from pipeline import events
from stages import listing
from stages.cli import tables
from stages.cli.common_options import argument
from stages.cli.terminal import Terminal, plain, short
from stages.common.declarations import OptionSet, OptionValues
from stages.common.option_kinds import TEXT, Word

if TYPE_CHECKING:
    from stages.cli.document import Document

_MAX_WIDTH = 110

KIND = argument(Word(), "KIND", "bundles, architectures or data. With none, all three in brief.")
PATTERN = argument(TEXT, "PATTERN", "Part of a name.")
OPTIONS = OptionSet(KIND, PATTERN)


def command(terminal: Terminal, values: OptionValues) -> None:
    """List the bundles under artifacts/, the architectures and the named data sets.

    Example: pipe list architectures resnet
    """
    pattern = values[PATTERN]
    entries_by_kind = listing.listing(values[KIND], pattern)
    fields = {
        kind: [entry if isinstance(entry, str) else asdict(entry) for entry in entries]
        for kind, entries in entries_by_kind.items()
    }
    terminal.fields.update(cast("Document", fields))
    is_overview = values[KIND] is None
    for position, (kind, entries) in enumerate(entries_by_kind.items()):
        if is_overview:
            if position:
                terminal.say()
            terminal.say(kind.replace("_", " ").capitalize(), "bold")
        if pattern and not entries:
            events.note(f"Nothing matches '{pattern}'.")
        else:
            _print_entries(terminal, kind, entries, is_overview=is_overview)


def _print_entries(terminal: Terminal, kind: str, entries: list[Any], *, is_overview: bool) -> None:
    if kind == "bundles":
        _print_bundles(terminal, entries)
    elif kind == "data_sets":
        for data_set in entries:
            terminal.say(f"{data_set.name:15}{data_set.state}")
    elif is_overview:
        terminal.write(textwrap.fill(", ".join(entries), min(terminal.width, _MAX_WIDTH)) + "\n")
        terminal.say("`pipe list architectures PATTERN` searches all of torchvision's and timm's.", "dim")
    else:
        terminal.write("".join(f"{name}\n" for name in entries))


def _print_bundles(terminal: Terminal, bundles: list[listing.BundleSummary]) -> None:
    if not bundles:
        terminal.say("None under artifacts/. `pipe run`, `pipe train` and `pipe load` make one.")
        return
    table = tables.new("bundle", "architecture", ">classes", "updated", "")
    for bundle in bundles:
        table.add_row(
            plain(short(bundle.path)),
            plain(bundle.architecture),
            f"{bundle.classes:,}" if bundle.classes else "",
            f"{datetime.fromisoformat(bundle.updated).astimezone():%Y-%m-%d %H:%M}",
            _describe_contents(bundle),
        )
    terminal.show(table)


def _describe_contents(bundle: listing.BundleSummary) -> str:
    parts = [] if bundle.finished else ["unfinished"]
    counts = {"ONNX file": len(bundle.onnx), "engine": bundle.engines, "result": bundle.results}
    for noun, count in counts.items():
        if count:
            parts.append(f"1 {noun}" if count == 1 else f"{count} {noun}s")
    return ", ".join(parts)
