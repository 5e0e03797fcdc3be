"""Where words go: results to standard output, and notes and progress to standard error."""

import os
import sys
from pathlib import Path
from typing import IO, Any, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.files import to_json
from pipeline.formatting import printable
from pipeline.results import records
from stages.cli.progress import ProgressBar, ProgressLog

CLOSED_PIPE = 141
_PIPED_WIDTH = 200


def plain(text: object, style: str = "") -> Text:
    """Labels and file names as text: no markup, and no control characters that a terminal would obey."""
    return Text(printable(text), style)


def short(path: Path | str) -> str:
    """A path as the user would type it here."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def discard(stream: IO[str]) -> None:
    """After a broken pipe, so that the flush at exit does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def __init__(self, stream: TextIO) -> None:
        width = None if stream.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
        super().__init__(file=stream, width=width, highlight=False, markup=False, emoji=False)

    def sentence(self, text: Text) -> None:
        """Wrapped between words for a person, and whole for a program."""
        self.print(text, soft_wrap=not self.is_terminal)

    def on_broken_pipe(self) -> None:
        """As in `pipe predict photos | head`. rich would exit 1, which means that a check failed."""
        discard(self.file)
        raise SystemExit(CLOSED_PIPE)


class Terminal:
    """Under --json, standard output holds one document, and all else goes to standard error."""

    def __init__(self, command: str, *, as_json: bool) -> None:
        self.command, self.as_json = command, as_json
        self.fields: dict[str, Any] = {}
        """The JSON document so far. A command that fails still gives what it has."""
        self._stdout = sys.stdout
        self._err = _Console(sys.stderr)
        self._out = self._err if as_json else _Console(sys.stdout)
        self._said: set[str] = set()
        self._progress = ProgressBar(self._err) if self._err.is_interactive else ProgressLog(self._err)

    def about(self, bundle: Bundle) -> Bundle:
        """Name the bundle that the command works on, which then gets its log."""
        self.fields["bundle"] = str(bundle.path)
        return bundle

    @property
    def width(self) -> int:
        return self._out.width

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Progress):
            self._progress.show(event)
        elif isinstance(event, events.Saving):
            self.fields["bundle"] = event.bundle
        elif event.text not in self._said:
            self._said.add(event.text)
            text = plain(f"Warning: {event.text}", "yellow") if event.warning else plain(event.text, "dim")
            self._err.sentence(text)

    def say(self, text: str = "", style: str = "") -> None:
        self._progress.clear()
        self._out.sentence(plain(text, style))

    def write(self, text: str) -> None:
        """As it is, for another program to read."""
        self._out.out(text, end="")

    def show(self, renderable: RenderableType) -> None:
        self._progress.clear()
        self._out.print(renderable)

    def finish(self, error: str | None, *, is_fault: bool = True) -> None:
        self._progress.clear()
        if error:
            self._err.sentence(plain(f"Error: {error}", "red") if is_fault else plain(error, "yellow"))
        if self.as_json:
            document = records.document(self.command) | self.fields | ({"error": error} if error else {})
            self._stdout.write(to_json(document))
        self._stdout.flush()
