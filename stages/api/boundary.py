"""What the command line is to a person, for a program: keywords for flags, and `logging` for notes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline import events
from pipeline.errors import to_pipe_error

_LOG = logging.getLogger("pipe")


@contextmanager
def public() -> Iterator[None]:
    """Around each call from outside."""
    try:
        with events.listening(_log):
            yield
    except Exception as error:
        if (known := to_pipe_error(error)) and known is not error:
            raise known from error
        raise


def _log(event: events.Event) -> None:
    if isinstance(event, events.Note):
        _LOG.log(logging.WARNING if event.warning else logging.INFO, event.text)
    elif isinstance(event, events.Progress) and not event.done:
        _LOG.debug(event.activity)
