"""Turns Ctrl-C and SIGTERM into a request, so that a run stops between two steps and not inside one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred() -> Iterator[threading.Event]:
    """The event is set by either signal. A second Ctrl-C interrupts at once."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:  # launchers and schedulers may send SIGTERM more than once
            signal.signal(signal.SIGINT, signal.default_int_handler)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
