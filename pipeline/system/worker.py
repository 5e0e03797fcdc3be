"""An object that lives in a process of its own, so that its crash or its memory costs nobody else.

`multiprocessing` would fork, or import the user's main script again; a plain child does neither.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, Self, cast

import psutil

from pipeline import events
from pipeline.errors import PipeError, summarize, to_pipe_error
from pipeline.images import reading

# -P and the parent's own search path: a user's pipeline.py in the working folder must not be found.
_START = "import sys; sys.path[:] = sys.argv[1:]; from pipeline.system.worker import serve; serve()"


class _Pulse:
    pass


class Worker:
    """Makes `factory(*args)` in a child. Between calls the child blocks on a pipe, and uses no CPU."""

    def __init__(
        self,
        factory: Callable[..., object],
        *args: object,
        env: Mapping[str, str] | None = None,
        patience: float | None = None,
    ) -> None:
        """A child that shows no sign of life for `patience` seconds of a call is killed."""
        self._patience, self._has_hung = patience, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(env or {})},
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        try:
            self._exchange((factory, args))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: object) -> Any:
        """Call a method of the object. Its events arrive here, and any failure as a PipeError."""
        return self._exchange((method, args))

    def ask_to_stop(self) -> None:
        if sys.platform != "win32":  # where this would kill it, and the console's Ctrl-C reaches it anyway
            self._process.terminate()

    def close(self) -> None:
        self._kill()
        self._process.wait()
        if not self._log.closed and (said := self._said()):
            logging.getLogger("pipe.worker").info("A child process printed:\n%s", said)
        for stream in (self._requests, self._replies, self._log):
            with suppress(OSError):
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, request: object) -> Any:
        try:
            _send(self._requests, request)
            while isinstance(reply := self._receive(), events.Event | _Pulse):
                if not isinstance(reply, _Pulse):
                    events.emit(reply)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise PipeError(self._cause_of_death()) from error
        if isinstance(reply, PipeError):
            raise reply
        return reply

    def _receive(self) -> Any:
        if self._patience is None:
            return pickle.load(self._replies)
        watchdog = threading.Timer(self._patience, self._give_up)
        watchdog.start()
        try:
            return pickle.load(self._replies)
        finally:
            watchdog.cancel()

    def _give_up(self) -> None:
        self._has_hung = True
        self._kill()

    def _kill(self) -> None:
        """With its own children, such as a compiler."""
        with suppress(psutil.Error):
            for child in (
                psutil.Process(self._process.pid).children(recursive=True)
                if self._process.poll() is None
                else ()
            ):
                child.kill()
        self._process.kill()

    def _said(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip()

    def _cause_of_death(self) -> str:
        if self._has_hung:
            return (
                f"It gave no sign of life for {self._patience:g} s, and was stopped. If it is only slow, "
                "give `pipe bench` a longer --timeout."
            )
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        last_words = self._said().splitlines()[-1:]
        if self._process.returncode == -9:
            return "Its process was killed, most likely for lack of memory. Try a smaller --batch-size."
        return " ".join([f"Its process died with status {self._process.returncode}.", *last_words])


def _send(stream: IO[bytes], message: object) -> None:
    # One write, so that events from a library's threads do not cut into each other.
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def serve() -> None:
    """The child's side: make the object, then answer calls until the parent goes away."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print goes to the log, not between the replies
    reading.allow_large_images()
    target: object = None
    events.on_heartbeat(lambda: _send(replies, _Pulse()))
    with events.listening(lambda event: _send(replies, event)), suppress(EOFError):
        while True:
            action, args = pickle.load(sys.stdin.buffer)
            try:
                if target is None:
                    target, reply = action(*args), None
                else:
                    reply = getattr(target, action)(*args)
            except Exception as error:
                reply = to_pipe_error(error) or PipeError(summarize(error))
                reply.add_note(traceback.format_exc())
            _send(replies, reply)
