"""Keeps an object in a child process, so that its crash or its memory use affects nothing else.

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
from typing import IO, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import psutil

from pipeline import events
from pipeline.errors import PipeError, UnexpectedError, summarize, to_pipe_error
from pipeline.images import reading

# -P and the parent's own search path: a user's pipeline.py in the working folder must not be found.
_START = "import sys; sys.path[:] = sys.argv[1:]; from pipeline.system.worker import serve; serve()"


T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_inherited_calls: list[bytes] = []


class _Heartbeat:
    """The child's message that it is still working."""


def repeat_in_children(call: Callable[[], object]) -> None:
    """Have every later Worker make this call first. Plug-ins register themselves in children this way."""
    pickled = pickle.dumps(call)
    if pickled not in _inherited_calls:
        _inherited_calls.append(pickled)


def run_in_child(work: Callable[[], R]) -> R:
    """Return the result of one call, made in a process of its own."""
    with Worker(work) as worker:
        return worker.call(_identity)


def _identity(value: T) -> T:
    return value


class Worker(Generic[T]):
    """Holds the result of `factory()` in a child process. Between calls the child uses no CPU."""

    def __init__(
        self, factory: Callable[[], T], *, env: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> None:
        """The child is killed if it sends no heartbeat or event for `timeout` seconds during a call."""
        self._timeout = timeout
        self._timed_out = False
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
            self._exchange(_inherited_calls)
            self._exchange(factory)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `function(the object, ...)`, computed in the child.

        `function` is a method of the object's class, or a module-level function. The child's events
        are emitted here, and any failure is raised as a PipeError.
        """
        return cast(R, self._exchange((function, args, kwargs)))

    def ask_to_stop(self) -> None:
        if sys.platform != "win32":  # where this would kill it, and the console's Ctrl-C reaches it anyway
            self._process.terminate()

    def close(self) -> None:
        self._kill()
        self._process.wait()
        output = "" if self._log.closed else self._output()
        if output:
            logging.getLogger("pipe.worker").info("A child process printed:\n%s", output)
        for stream in (self._requests, self._replies, self._log):
            with suppress(OSError):
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, request: object) -> object:
        try:
            _send(self._requests, request)
            reply = self._receive()
            while isinstance(reply, events.Event | _Heartbeat):
                if not isinstance(reply, _Heartbeat):
                    events.emit(reply)
                reply = self._receive()
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise PipeError(self._exit_reason()) from error
        if isinstance(reply, PipeError):
            raise reply
        return reply

    def _receive(self) -> Any:
        if self._timeout is None:
            return pickle.load(self._replies)
        watchdog = threading.Timer(self._timeout, self._time_out)
        watchdog.start()
        try:
            return pickle.load(self._replies)
        finally:
            watchdog.cancel()

    def _time_out(self) -> None:
        self._timed_out = True
        self._kill()

    def _kill(self) -> None:
        """Kill the child and its own children, such as a compiler."""
        if self._process.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(self._process.pid).children(recursive=True):
                    descendant.kill()
        self._process.kill()

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip()

    def _exit_reason(self) -> str:
        if self._timed_out:
            return (
                f"The process did not respond for {self._timeout:g} s and was stopped. If it is only slow, "
                "give `pipe bench` a longer --timeout."
            )
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        if self._process.returncode == -9:
            return "The process was killed, most likely for lack of memory. Try a smaller --batch-size."
        last_line = self._output().splitlines()[-1:]
        return " ".join([f"The process exited with status {self._process.returncode}.", *last_line])


def _send(stream: IO[bytes], message: object) -> None:
    # One write, so that events from a library's threads are not interleaved.
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def serve() -> None:
    """Run the child's side: make the object, then answer calls until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print goes to the log, not between the replies
    reading.allow_large_images()
    events.on_heartbeat(lambda: _send(replies, _Heartbeat()))
    with events.listening(lambda event: _send(replies, event)), suppress(EOFError):
        try:
            for inherited_call in pickle.load(sys.stdin.buffer):
                pickle.loads(inherited_call)()
            _send(replies, None)
            factory = pickle.load(sys.stdin.buffer)
            target = factory()
        except Exception as error:
            _send(replies, _for_parent(error))
            return
        _send(replies, None)
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                reply = function(target, *args, **kwargs)
            except Exception as error:
                reply = _for_parent(error)
            _send(replies, reply)


def _for_parent(error: Exception) -> PipeError:
    """Convert an exception to one that can be pickled, with the child's traceback as a note."""
    converted = to_pipe_error(error)
    if converted is None:
        converted = UnexpectedError(summarize(error))
        converted.is_runtime_error = isinstance(error, RuntimeError)
    converted.add_note(traceback.format_exc())
    return converted
