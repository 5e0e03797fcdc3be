"""What `list` and `doctor` found, as tables and as fields of the JSON document."""

import textwrap
from dataclasses import asdict
from datetime import datetime
from typing import Any

from pipeline import events
from stages.cli import tables
from stages.cli.terminal import Terminal, plain, short
from stages.doctor import Check
from stages.listing import BundleSummary


def listing(terminal: Terminal, found: dict[str, list[Any]], pattern: str | None, *, is_brief: bool) -> None:
    terminal.fields |= {
        kind: [each if isinstance(each, str) else asdict(each) for each in things]
        for kind, things in found.items()
    }
    for place, (kind, things) in enumerate(found.items()):
        if is_brief:
            if place:
                terminal.say()
            terminal.say(kind.replace("_", " ").capitalize(), "bold")
        if pattern and not things:
            events.note(f"None match '{pattern}'.")
        elif kind == "bundles" and things:
            _bundles(terminal, things)
        elif kind == "bundles":
            terminal.say("None under artifacts/. `pipe run`, `pipe train` and `pipe load` make one.")
        elif kind == "data_sets":
            for each in things:
                terminal.say(f"{each.name:15}{each.state}")
        elif is_brief:
            terminal.write(textwrap.fill(", ".join(things), min(terminal.width, 110)) + "\n")
            terminal.say("`pipe list architectures PATTERN` searches all of torchvision's and timm's.", "dim")
        else:
            terminal.write("".join(f"{name}\n" for name in things))


def _bundles(terminal: Terminal, found: list[BundleSummary]) -> None:
    table = tables.new("bundle", "architecture", ">classes", "updated", "")
    for each in found:
        counts = {"ONNX file": len(each.onnx), "engine": each.engines, "result": each.results}
        held = [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
        table.add_row(
            plain(short(each.path)),
            plain(each.architecture),
            f"{each.classes:,}" if each.classes else "",
            f"{datetime.fromisoformat(each.updated).astimezone():%Y-%m-%d %H:%M}",
            ", ".join(["unfinished"] * (not each.finished) + held),
        )
    terminal.show(table)


def checks(terminal: Terminal, found: list[Check], machine: dict[str, Any]) -> None:
    terminal.fields |= {"environment": machine, "checks": list(map(asdict, found))}
    features = ", ".join(machine["cpu_features"])
    terminal.say(f"{machine['cpu']}, {machine['cpus']} CPUs{f' ({features})' if features else ''}", "bold")
    for gpu in machine["gpus"]:
        terminal.say(f"{gpu['name']}, {gpu['memory_mb']:,} MB, driver for CUDA {gpu['cuda_driver']}", "bold")
    versions = {"Python": machine["python"], **machine["versions"]}
    terminal.say(", ".join(f"{name} {version}" for name, version in versions.items() if version), "dim")
    table = tables.new("what", "device", "status", "")
    styles = {"ok": "green", "unavailable": "yellow", "failed": "red"}
    for check in found:
        table.add_row(
            check.name, check.device, plain(check.status, styles[check.status]), plain(check.detail)
        )
    terminal.say()
    terminal.show(table)
