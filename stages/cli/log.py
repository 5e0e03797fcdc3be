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
_MOST_BYTES = 10**6
_STDERR = 2


class Log:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, text: str) -> None:
        with suppress(OSError):  # a full disk must not end the work
            os.write(self._file.fileno(), f"{text}\n".encode(errors="replace"))

    def add_to(self, bundle: Path, command: str) -> None:
        """If anything was said. The oldest lines make room."""
        path = bundle / NAME
        with suppress(OSError):
            self._file.seek(max(0, os.fstat(self._file.fileno()).st_size - _MOST_BYTES))
            if said := self._file.read():
                before = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
                heading = f"--- {now()} {command}\n".encode(errors="replace")
                files.write_bytes(path, (before + heading + said)[-_MOST_BYTES:])


@contextmanager
def diverted() -> Iterator[Log]:
    """`sys.stderr` stays on the terminal, for pipe's own words and for the bars of downloads."""
    with tempfile.TemporaryFile(buffering=0) as file, ExitStack() as stack:
        log = Log(file)
        stack.enter_context(_logging_to(log))
        if not (sys._xoptions.get("importtime") or os.environ.get("PYTHONPROFILEIMPORTTIME")):
            stack.enter_context(redirect_stderr(stack.enter_context(_native_output_to(file))))
        yield log


@contextmanager
def _logging_to(log: Log) -> Iterator[None]:
    """In the handlers' class, since most libraries give their loggers one of their own."""
    usual = logging.StreamHandler.emit

    def emit(handler: "logging.StreamHandler[TextIO]", record: logging.LogRecord) -> None:
        if handler.stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            try:
                log.write(handler.format(record))
            except Exception:  # as with the usual handler, a slip in a message must not end the work
                log.write(f"{record.name}: {record.msg!r} % {record.args!r}")
        else:
            usual(handler, record)

    logging.StreamHandler.emit = emit  # type: ignore[method-assign, assignment]
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("pipe").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.StreamHandler.emit = usual  # type: ignore[method-assign]
        logging.disable()  # for those that speak as the process ends


@contextmanager
def _native_output_to(file: IO[bytes]) -> Iterator[TextIO]:
    """Gives the terminal's stream, which stays open: a library may hold on to it."""
    sys.stderr.flush()
    terminal = os.fdopen(os.dup(_STDERR), "w", 1, sys.stderr.encoding, "replace")
    faulthandler.enable(terminal)  # a crash would otherwise leave no word
    os.dup2(file.fileno(), _STDERR)
    try:
        yield terminal
    finally:
        os.dup2(terminal.fileno(), _STDERR)
