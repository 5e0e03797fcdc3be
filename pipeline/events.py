"""Notes, warnings and progress. The library emits them, and the command line or the API listens."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_HEARTBEATS = 0.5


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Progress:
    activity: str
    done: int = 0
    total: int | None = None
    minor: bool = False
    """Whether it is shown only on a terminal, and left out of a log."""
    figures: str = ""
    """The latest readings, such as a loss."""
    logged: bool | None = None
    """Whether a log gets this line. With None, the listener decides."""
    seconds_left: float | None = None
    """The time left in the larger work that this is a step of, such as a search with a time limit."""


@dataclass(frozen=True)
class Saving:
    """A run has begun to write into this bundle."""

    bundle: str


Event = Note | Progress | Saving


class Listener(Protocol):
    def __call__(self, event: Event, /) -> None: ...


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


def listening(listener: Listener) -> AbstractContextManager[None]:
    return _with_listeners((*_listeners.get(), listener))


def silenced() -> AbstractContextManager[None]:
    return _with_listeners(())


@contextmanager
def _with_listeners(listeners: tuple[Listener, ...]) -> Iterator[None]:
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Collect the notes emitted inside the block, so that a result can store them."""
    notes: list[str] = []

    def keep(event: Event) -> None:
        if isinstance(event, Note) and event.text not in notes:
            notes.append(event.text)

    with listening(keep):
        yield notes


def emit(event: Event) -> None:
    for listener in _listeners.get():
        listener(event)


class _HeartbeatState:
    listener: Callable[[], None] | None = None
    last_sent = 0.0


def on_heartbeat(listener: Callable[[], None]) -> None:
    """Set the listener for the whole process, because heartbeats come from any thread."""
    _HeartbeatState.listener = listener


def heartbeat() -> None:
    """Signal that long work is still going, so that its Worker does not time out. This is very cheap."""
    if (
        _HeartbeatState.listener
        and time.monotonic() - _HeartbeatState.last_sent > _SECONDS_BETWEEN_HEARTBEATS
    ):
        _HeartbeatState.last_sent = time.monotonic()
        _HeartbeatState.listener()


def note(text: str) -> None:
    emit(Note(text))


def warn(text: str) -> None:
    emit(Note(text, warning=True))


def begin(activity: str, *, minor: bool = False, seconds_left: float | None = None) -> None:
    """Announce work that has no count of steps."""
    emit(Progress(activity, minor=minor, seconds_left=seconds_left))


def track(items: Iterable[T], activity: str, total: int | None) -> Iterator[T]:
    """Yield the items, and report progress after each."""
    emit(Progress(activity, 0, total))
    for done, item in enumerate(items, start=1):
        yield item
        emit(Progress(activity, done, total))
