"""Figures and names as people read them, alike in the terminal, the report and a spreadsheet."""

import shlex
import subprocess
import sys
import unicodedata
from typing import Any


def printable(text: object) -> str:
    """With no control character that a terminal would obey, and nothing that UTF-8 cannot hold."""
    return "".join("?" if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text))


def command(*words: object) -> str:
    """As it is typed into this system's shell."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(list(map(str, words)))


def cell(text: str) -> str:
    """For CSV. A spreadsheet would take these beginnings for formulas."""
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
        else text
    )


def size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{max(count / 1e3, count > 0):.0f} kB"


def percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{fraction:.2%}"


def figure(value: float | None) -> str | None:
    """About three digits."""
    if value is None:
        return None
    return (
        f"{value:.2g}" if 0 < value < 0.1 else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    )


def points(difference: float, interval: list[float]) -> str:
    return "{:+.2f} [{:+.2f}, {:+.2f}]".format(*(100 * each for each in (difference, *interval)))


def times(speedup: dict[str, Any] | None) -> str | None:
    if speedup is None:
        return None
    low, high = speedup["interval"] or (None, None)
    return f"{speedup['ratio']:.2f}x" + ("" if low == high else f" [{low:.2f}, {high:.2f}]")
