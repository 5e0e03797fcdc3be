"""Failures that a user can act on. Each message gives the cause and the next step, on one line."""

import difflib
import re
from collections.abc import Collection, Iterable
from itertools import islice

_MOST_COMPARED = 50_000  # about a second's worth
# As torch, ONNX Runtime, cuDNN and cuBLAS, TensorRT, DALI, DirectML and pycuda word it.
_NO_MEMORY = re.compile(
    r"out.?of.?memory|(can't|cannot|failed to|unable to) allocate|ALLOC_FAILED|bad.alloc|8007000E"
    r"|ErrorMemoryAllocation|^MemoryError",
    re.IGNORECASE,
)


class PipeError(Exception):
    """Something failed through no fault of the input."""

    exit_status = 4


class OutOfMemory(PipeError):
    def __init__(
        self, message: str = "Out of memory. Try a smaller --batch-size or a narrower --precision."
    ) -> None:
        super().__init__(message)


class DiskFull(PipeError):
    def __init__(
        self, message: str = "The disk is full. Free some space, and run the command again."
    ) -> None:
        super().__init__(message)


class CheckFailed(PipeError):
    """The work ran, and its result is not good enough to keep."""

    exit_status = 1


class BadInput(PipeError):
    """A file, name or flag is wrong."""

    exit_status = 2


class Unavailable(PipeError):
    """An engine, device or feed cannot run on this machine."""

    exit_status = 3


class Stopped(PipeError):
    """The work was interrupted, and has been saved."""

    exit_status = 130


def near_matches(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests names like `name`, with a leading space, or nothing."""
    close = difflib.get_close_matches(name, list(islice(known, _MOST_COMPARED)), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_choice(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise BadInput(f"Unknown {what} '{name}'. Choose from {', '.join(choices)}.")


def require_range(flag: str, value: int | None, lowest: int, highest: int | None = None) -> None:
    if value is not None and not lowest <= value <= (highest or value):
        span = f"from {lowest} to {highest:,}" if highest else f"of {lowest} or more"
        raise BadInput(f"{flag} takes a number {span}, not {value}.")


def is_out_of_memory(error: BaseException | str) -> bool:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return _NO_MEMORY.search(text) is not None


def summarise(error: BaseException) -> str:
    """One line for any exception: ours whole, a library's by its type and first line."""
    if isinstance(error, PipeError):
        return str(error)
    first_line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line[:300]}".rstrip(": ")
