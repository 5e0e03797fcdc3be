"""Turns Ctrl-C and SIGTERM into a request, so that a run stops between two steps and not inside one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred() -> Iterator[threading.Event]:
    """Yield an event that either signal sets. A second Ctrl-C interrupts at once."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:  # launchers and schedulers may send SIGTERM more than once
            signal.signal(signal.SIGINT, signal.default_int_handler)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
