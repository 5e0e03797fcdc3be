"""Shows progress and the time left: as a bar on a terminal, and as occasional lines in a pipe or a log."""

import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text

from pipeline import formatting
from pipeline.events import Progress

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 30


class ProgressLog:
    """Prints a line when a major step starts, and every half minute while a long one goes on."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._first_event: Progress | None = None
        self._started_at = time.monotonic()
        self._printed_at = self._started_at

    def show(self, event: Progress) -> None:
        now = time.monotonic()
        is_new = _starts_activity(event, self._first_event)
        if is_new:
            self._first_event = event
            self._started_at = now
        if self._is_due(event, now, is_new=is_new):
            self._printed_at = now
            self._console.print(_text(self._line(event, now)), soft_wrap=True)

    def clear(self) -> None:
        self._first_event = None

    def _is_due(self, event: Progress, now: float, *, is_new: bool) -> bool:
        if event.logged is not None:
            return event.logged
        if is_new and event.total is None and not event.minor:
            return True
        if event.seconds_left is not None:  # a step of longer work, whose short steps must not hide it
            return now - self._printed_at >= _SECONDS_BETWEEN_LINES
        return now - max(self._printed_at, self._started_at) >= _SECONDS_BETWEEN_LINES

    def _line(self, event: Progress, now: float) -> str:
        line = event.activity
        if event.total:
            line += f": {event.done:,} of {event.total:,}"
        elif event.done:
            line += f": {event.done:,}"
        seconds_left = self._seconds_left(event, now)
        if seconds_left is not None:
            line += f", {_describe_time_left(seconds_left, event)}"
        elif not (event.total or event.done):
            line += "..."
        return f"{line}  {event.figures}".rstrip()

    def _seconds_left(self, event: Progress, now: float) -> float | None:
        if event.seconds_left is not None:
            return event.seconds_left
        steps_timed = event.done - self._first_event.done if self._first_event else 0
        if not event.total or steps_timed <= 0:
            return None
        return (now - self._started_at) / steps_timed * (event.total - event.done)


class _BarWithFigures(progress.Progress):
    figures = ""
    """A line under the bar."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        if self.figures:
            yield _text(self.figures)


class ProgressBar:
    def __init__(self, console: Console) -> None:
        self._first_event: Progress | None = None
        self._drawn_at = 0.0
        self._bar = _BarWithFigures(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # a thread that redraws would disturb the timings
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def show(self, event: Progress) -> None:
        is_new = _starts_activity(event, self._first_event)
        if not is_new and time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_DRAWS:
            return
        self._drawn_at = time.monotonic()
        self._bar.figures = event.figures
        if event.seconds_left is not None:
            self._bar.figures = f"{event.figures}  {_describe_time_left(event.seconds_left, event)}".lstrip()
        if is_new:
            self._first_event = event
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(formatting.printable(event.activity), total=event.total, completed=event.done)
            self._bar.start()
        else:
            self._bar.update(self._bar.task_ids[0], completed=event.done, refresh=True)

    def clear(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        self._first_event = None


def _starts_activity(event: Progress, current: Progress | None) -> bool:
    return current is None or event.activity != current.activity or not event.done


def _describe_time_left(seconds: float, event: Progress) -> str:
    """Counted work has an estimate. Other work has a time limit, and may end sooner."""
    return f"{'about' if event.total else 'at most'} {formatting.duration(seconds)} left"


def _text(line: str) -> Text:
    return Text(formatting.printable(line))
