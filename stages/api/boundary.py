"""What every call of the API shares: notes go to `logging`, and known failures become PipeErrors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline import events
from pipeline.errors import to_pipe_error

_LOG = logging.getLogger("pipe")


@contextmanager
def api_call() -> Iterator[None]:
    """Wrap a call from the user's program, as a decorator or in a `with` statement."""
    try:
        with events.listening(_log):
            yield
    except Exception as error:
        pipe_error = to_pipe_error(error)
        if pipe_error and pipe_error is not error:
            raise pipe_error from error
        raise


def _log(event: events.Event) -> None:
    if isinstance(event, events.Note):
        _LOG.log(logging.WARNING if event.warning else logging.INFO, event.text)
    elif isinstance(event, events.Progress) and not event.done:
        _LOG.debug(event.activity)
