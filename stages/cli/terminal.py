"""Where words go: results to standard output, and notes and progress to standard error."""

import os
import sys
import time
import unicodedata
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text

from pipeline import events, results
from pipeline.files import to_json

_PIPED_WIDTH = 200
_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_PIPED_LINES = 30


def plain(text: object, style: str = "") -> Text:
    """Labels and file names as text: no markup, and no control characters that a terminal would obey."""
    return Text("".join("?" if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text)), style)


def short(path: Path | str) -> str:
    """A path as the user would type it here."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def _console(stream: Any) -> Console:
    width = None if stream.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    return Console(file=stream, width=width, highlight=False, markup=False, emoji=False)


class Terminal:
    """Under --json, standard output holds one document, and all else goes to standard error."""

    def __init__(self, command: str, *, as_json: bool) -> None:
        self.command, self.as_json = command, as_json
        self.fields: dict[str, Any] = {}
        """The JSON document so far. A command that fails still gives what it has."""
        self._stdout = sys.stdout
        self._err = _console(sys.stderr)
        self._out = self._err if as_json else _console(sys.stdout)
        self._said: set[str] = set()
        self._activity, self._shown_at = "", 0.0
        # It is drawn by hand, as a thread that redraws would disturb the timings.
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=self._err,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @property
    def width(self) -> int:
        return self._out.width

    def __call__(self, event: events.Note | events.Progress) -> None:
        if isinstance(event, events.Progress):
            self._show_progress(event)
        elif event.text not in self._said:
            self._said.add(event.text)
            text = plain(f"Warning: {event.text}", "yellow") if event.warning else plain(event.text, "dim")
            self._err.print(text, soft_wrap=True)

    def say(self, text: str = "", style: str = "") -> None:
        self.show(plain(text, style), soft_wrap=True)

    def show(self, renderable: RenderableType, *, soft_wrap: bool = False) -> None:
        self._clear_bar()
        self._out.print(renderable, soft_wrap=soft_wrap)

    def finish(self, error: str | None) -> None:
        self._clear_bar()
        if error:
            self._err.print(plain(f"Error: {error}", "red"), soft_wrap=True)
        if self.as_json:
            document = results.document(self.command) | self.fields | ({"error": error} if error else {})
            self._stdout.write(to_json(document))
        self._stdout.flush()

    def _show_progress(self, event: events.Progress) -> None:
        is_new = event.activity != self._activity or not event.done
        interval = _SECONDS_BETWEEN_DRAWS if self._err.is_interactive else _SECONDS_BETWEEN_PIPED_LINES
        if not is_new and time.monotonic() - self._shown_at < interval:
            return
        self._activity, self._shown_at = event.activity, time.monotonic()
        if not self._err.is_interactive:  # a log gets a line for each step, and for long counts only
            if not is_new or (event.total is None and not event.minor):
                count = f": {event.done:,} of {event.total:,}" if event.total else "..."
                self._err.print(plain(event.activity + count), soft_wrap=True)
        elif is_new:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(plain(event.activity).plain, total=event.total, completed=event.done)
            self._bar.start()
        else:
            self._bar.update(self._bar.task_ids[0], completed=event.done, refresh=True)

    def _clear_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        self._activity = ""
