"""The commands that say what there is here, and what works."""

from typing import Annotated

import typer

from pipeline.errors import PipeError
from pipeline.system import environment
from stages import doctor, listing
from stages.cli import inventory
from stages.cli.terminal import Terminal


def list_command(
    terminal: Terminal,
    *,
    kind: Annotated[
        str | None, typer.Argument(metavar="KIND", help="bundles, architectures or data.")
    ] = None,
    pattern: Annotated[str | None, typer.Argument(metavar="PATTERN", help="Part of a name.")] = None,
) -> None:
    """Show the bundles under artifacts/, the architectures and the named data sets.

    Example: pipe list architectures resnet
    """
    found = listing.listing(kind and kind.lower(), pattern)
    inventory.listing(terminal, found, pattern, is_brief=kind is None)


def doctor_command(terminal: Terminal) -> None:
    """Try each engine, device and feed, and say how to mend the rest.

    Example: pipe doctor
    """
    checks = doctor.doctor()
    inventory.checks(terminal, checks, environment.describe())
    if failed := [check for check in checks if check.status == "failed"]:
        raise PipeError(f"{failed[0].name} should work here, and does not. {failed[0].detail}")
