"""Keeps what libraries print and log out of the terminal, and adds it to the bundle's log."""

import faulthandler
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import IO, TextIO

from pipeline import files
from pipeline.bundle.manifest import now

NAME = "pipe.log"
_MAX_BYTES = 10**6
_STDERR = 2


class Log:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, text: str) -> None:
        with suppress(OSError):  # a full disk must not end the work
            os.write(self._file.fileno(), f"{text}\n".encode(errors="replace"))

    def append_to(self, bundle: Path, command: str) -> None:
        """Append any captured output to the bundle's log, which drops its oldest lines."""
        path = bundle / NAME
        with suppress(OSError):
            self._file.seek(max(0, os.fstat(self._file.fileno()).st_size - _MAX_BYTES))
            captured = self._file.read()
            if captured:
                earlier = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
                heading = f"--- {now()} {command}\n".encode(errors="replace")
                files.write_bytes(path, (earlier + heading + captured)[-_MAX_BYTES:])


@contextmanager
def capturing() -> Iterator[Log]:
    """Capture logging and native stderr. `sys.stderr` stays on the terminal, for messages and progress."""
    with tempfile.TemporaryFile(buffering=0) as file, ExitStack() as stack:
        log = Log(file)
        stack.enter_context(_logging_to(log))
        if not (sys._xoptions.get("importtime") or os.environ.get("PYTHONPROFILEIMPORTTIME")):
            terminal = stack.enter_context(_native_output_to(file))
            stack.enter_context(redirect_stderr(terminal))
        yield log


@contextmanager
def _logging_to(log: Log) -> Iterator[None]:
    """Patch StreamHandler itself, because most libraries attach their own handler to their loggers."""
    original_emit = logging.StreamHandler.emit

    def emit(handler: "logging.StreamHandler[TextIO]", record: logging.LogRecord) -> None:
        if handler.stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            try:
                log.write(handler.format(record))
            except Exception:  # a malformed log message must not end the work
                log.write(f"{record.name}: {record.msg!r} % {record.args!r}")
        else:
            original_emit(handler, record)

    logging.StreamHandler.emit = emit  # type: ignore[method-assign, assignment]
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("pipe").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.StreamHandler.emit = original_emit  # type: ignore[method-assign]
        logging.disable()  # some libraries log as the process exits


@contextmanager
def _native_output_to(file: IO[bytes]) -> Iterator[TextIO]:
    """Redirect descriptor 2, and yield a stream to the terminal. It stays open: a library may keep it."""
    sys.stderr.flush()
    terminal = os.fdopen(os.dup(_STDERR), "w", 1, sys.stderr.encoding, "replace")
    faulthandler.enable(terminal)  # a crash would otherwise print nothing
    os.dup2(file.fileno(), _STDERR)
    try:
        yield terminal
    finally:
        os.dup2(terminal.fileno(), _STDERR)
