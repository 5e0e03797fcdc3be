"""Failures that a user can act on. Each message gives the cause and the next step, on one line."""

import difflib
import errno
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

_MAX_NAMES_COMPARED = 50_000  # this many take about a second
# These libraries share no exception type for it, so this goes by the message: torch,
# ONNX Runtime, cuDNN and cuBLAS, TensorRT, DALI, DirectML and pycuda.
_NO_MEMORY = re.compile(
    r"out.?of.?memory|(can't|cannot|failed to|unable to) allocate|ALLOC_FAILED|bad.alloc|8007000E"
    r"|ErrorMemoryAllocation|^MemoryError",
    re.IGNORECASE,
)
_PATH_ERRORS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


class PipeError(Exception):
    """The base class of pipe's errors. Raised directly, it is a failure that the input did not cause."""

    exit_status = 4
    result: Any = None
    """What the function would have returned, if the work finished despite the error."""


class OutOfMemory(PipeError):
    def __init__(
        self, message: str = "Out of memory. Try a smaller --batch-size, or a smaller model."
    ) -> None:
        super().__init__(message)


class DiskFull(PipeError):
    def __init__(
        self, message: str = "The disk is full. Free some space, and run the command again."
    ) -> None:
        super().__init__(message)


class CheckFailed(PipeError):
    """The work ran, and its result failed a check, such as the accuracy budget."""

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


class UnexpectedError(PipeError):
    """A child process raised an exception that pipe has no advice for."""

    is_runtime_error = False
    """Whether the original was a RuntimeError, which is what torch raises when another rank dies."""


@dataclass
class Attempt:
    error: PipeError | None = None


@contextmanager
def attempt() -> Iterator[Attempt]:
    """Run one of several independent steps, and catch its failure so that the others can go on.

    BadInput is not caught, because it would fail every other step too.
    """
    outcome = Attempt()
    try:
        yield outcome
    except BadInput:
        raise
    except PipeError as error:
        outcome.error = error


def near_matches(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known names that are like `name`, or an empty string."""
    close = difflib.get_close_matches(name, list(islice(known, _MAX_NAMES_COMPARED)), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def reject_flags(when: str, **flags: object) -> None:
    """Raise BadInput if any of these flags is set. `when` says where they do apply."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise BadInput(f"{flag_of(name)} applies {when}. Leave it out.")


def require_choice(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise BadInput(f"Unknown {what} '{name}'. Choose from {', '.join(choices)}.")


def require_range(flag: str, value: int | None, lowest: int, highest: int | None = None) -> None:
    if value is None:
        return
    if highest is None and value < lowest:
        raise BadInput(f"{flag} takes a number of {lowest} or more, not {value}.")
    if highest is not None and not lowest <= value <= highest:
        raise BadInput(f"{flag} takes a number from {lowest} to {highest:,}, not {value}.")


def is_out_of_memory(error: BaseException | str) -> bool:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return _NO_MEMORY.search(text) is not None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def to_pipe_error(error: Exception) -> PipeError | None:
    """Convert an exception to one that a user can act on. Returns None for what looks like a bug."""
    if isinstance(error, PipeError):
        return error
    if is_disk_full(error):
        return DiskFull()
    if isinstance(error, OSError) and error.errno in _PATH_ERRORS and error.filename:
        return BadInput(f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
    return OutOfMemory() if is_out_of_memory(error) else None


def most_severe(errors: Iterable[PipeError | None]) -> PipeError | None:
    return max(filter(None, errors), key=lambda error: error.exit_status, default=None)


def summarize(error: BaseException) -> str:
    """Return one line: a PipeError's whole message, or another exception's type and first line."""
    if isinstance(error, PipeError):
        return str(error)
    first_line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line[:300]}".rstrip(": ")
