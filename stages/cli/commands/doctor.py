"""`pipe doctor`."""

from pipeline import environment
from pipeline.errors import PipeError
from stages import doctor
from stages.cli import render
from stages.cli.terminal import Terminal


def doctor_command(terminal: Terminal) -> None:
    """Try each engine, device and feed, and say how to mend the rest.

    Example: pipe doctor
    """
    checks = doctor.doctor()
    render.checks(terminal, checks, environment.describe())
    if failed := [check for check in checks if check.status == "failed"]:
        raise PipeError(f"{failed[0].name} should work here, and does not. {failed[0].detail}")
