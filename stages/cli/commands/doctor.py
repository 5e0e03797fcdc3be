"""`pipe doctor`."""

from dataclasses import asdict
from typing import Any

from pipeline.errors import PipeError
from pipeline.system import environment
from stages import doctor
from stages.cli import tables
from stages.cli.terminal import Terminal, plain
from stages.common.declarations import OptionSet, OptionValues

_STATUS_STYLES = {"ok": "green", "unavailable": "yellow", "failed": "red"}

OPTIONS = OptionSet()


def command(terminal: Terminal, values: OptionValues) -> None:
    """Try each engine, device and feed, and say how to fix those that do not work.

    Example: pipe doctor
    """
    checks = doctor.doctor()
    machine = environment.describe()
    terminal.fields |= {"environment": machine, "checks": [asdict(check) for check in checks]}
    _print_machine(terminal, machine)
    _print_checks(terminal, checks)
    failed = next((check for check in checks if check.status == "failed"), None)
    if failed:
        raise PipeError(f"{failed.name} should work on this machine, but failed. {failed.detail}")


def _print_machine(terminal: Terminal, machine: dict[str, Any]) -> None:
    cpu = f"{machine['cpu']}, {machine['cpus']} CPUs"
    if machine["cpu_features"]:
        cpu += f" ({', '.join(machine['cpu_features'])})"
    terminal.say(cpu, "bold")
    for gpu in machine["gpus"]:
        terminal.say(f"{gpu['name']}, {gpu['memory_mb']:,} MB, driver for CUDA {gpu['cuda_driver']}", "bold")
    versions = {"Python": machine["python"], **machine["versions"]}
    terminal.say(", ".join(f"{name} {version}" for name, version in versions.items() if version), "dim")


def _print_checks(terminal: Terminal, checks: list[doctor.Check]) -> None:
    table = tables.new("check", "device", "status", "")
    for check in checks:
        status = plain(check.status, _STATUS_STYLES[check.status])
        table.add_row(check.name, check.device, status, plain(check.detail))
    terminal.say()
    terminal.show(table)
