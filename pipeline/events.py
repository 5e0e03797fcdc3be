"""How the library says what it is doing without knowing who listens. By default nobody does."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_PULSES = 0.5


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
    """Worth showing to someone who waits, but not worth a line in a log."""
    figures: str = ""
    """The latest readings, such as a loss."""
    logged: bool | None = None
    """Whether a log gets this line. None leaves it to the listener's own pace."""
    seconds_left: float | None = None
    """For work that ends at a time limit and not at a count: the most that it can still take."""


@dataclass(frozen=True)
class Saving:
    """A run has begun to write into this bundle."""

    bundle: str


Event = Note | Progress | Saving


class Listener(Protocol):
    def __call__(self, event: Event, /) -> None: ...


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


def listening(listener: Listener) -> AbstractContextManager[None]:
    return _heard_by((*_listeners.get(), listener))


def silenced() -> AbstractContextManager[None]:
    return _heard_by(())


@contextmanager
def _heard_by(listeners: tuple[Listener, ...]) -> Iterator[None]:
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Keep the notes made inside the block, so that a result can carry them."""
    notes: list[str] = []

    def keep(event: Event) -> None:
        if isinstance(event, Note) and event.text not in notes:
            notes.append(event.text)

    with listening(keep):
        yield notes


def emit(event: Event) -> None:
    for listener in _listeners.get():
        listener(event)


class _Heart:
    listener: Callable[[], None] | None = None
    last = 0.0


def on_heartbeat(listener: Callable[[], None]) -> None:
    """For the whole process, since pulses come from any thread."""
    _Heart.listener = listener


def heartbeat() -> None:
    """Long work that has nothing to report says that it is alive. It costs next to nothing."""
    if _Heart.listener and time.monotonic() - _Heart.last > _SECONDS_BETWEEN_PULSES:
        _Heart.last = time.monotonic()
        _Heart.listener()


def note(text: str) -> None:
    emit(Note(text))


def warn(text: str) -> None:
    emit(Note(text, warning=True))


def begin(activity: str, *, minor: bool = False, seconds_left: float | None = None) -> None:
    """Announce work that has no count of steps."""
    emit(Progress(activity, minor=minor, seconds_left=seconds_left))


def track(items: Iterable[T], activity: str, total: int | None) -> Iterator[T]:
    emit(Progress(activity, 0, total))
    for done, item in enumerate(items, start=1):
        yield item
        emit(Progress(activity, done, total))
