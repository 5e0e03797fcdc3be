"""Predictions as text, JSON Lines or CSV, each written as it comes."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from pipeline import events, files, formatting
from pipeline.errors import BadInput, require_choice
from pipeline.runtime.predictions import Prediction
from stages.cli.terminal import CLOSED_PIPE, Terminal, discard

_TEXT, _JSON_LINES, _CSV = _LAYOUTS = ("text", "jsonl", "csv")
_SUFFIXES = {".jsonl": _JSON_LINES, ".csv": _CSV}

Write = Callable[[Prediction], None]


def layout_for(name: str | None, save: Path | None, *, as_json: bool) -> str:
    layout = name.lower() if name else _SUFFIXES.get(save.suffix.lower(), _TEXT) if save else _TEXT
    require_choice("--format", layout, _LAYOUTS)
    if save and layout == _TEXT:
        raise BadInput(
            f"Cannot tell how to write {save}. End its name in .jsonl or .csv, or give that as --format."
        )
    if as_json and not save and layout != _TEXT:
        raise BadInput(
            f"--json and --format {layout} both want standard output. Add --save FILE, or drop one."
        )
    return layout


def show(
    terminal: Terminal,
    found: Iterable[Prediction],
    count: int | None,
    top: int,
    layout: str,
    save: Path | None,
) -> None:
    """Raises BadInput at the end if any image could not be read."""
    listed = terminal.fields["predictions"] = []
    first_error, errors, done = None, 0, 0
    with _writer(terminal, layout, save, top) as write:
        for prediction in events.track(found, "Labelling", count) if save else found:
            write(prediction)
            if terminal.as_json:
                listed.append(_record(prediction))
            first_error, errors, done = (
                first_error or prediction.error,
                errors + bool(prediction.error),
                done + 1,
            )
    if save:
        terminal.say(f"Labelled {done - errors:,} image(s) into {save}.")
    if first_error:
        raise BadInput(f"{errors:,} images could not be read. " * (errors > 1) + first_error)


@contextmanager
def _writer(terminal: Terminal, layout: str, save: Path | None, top: int) -> Iterator[Write]:
    if save:
        # An earlier file stays whole until this one is, and hours of labels outlast an interrupt.
        partial = save.with_name(f"{save.name}.partial")
        save.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                yield _lines(file, layout, top)
        except BaseException:
            events.note(f"The labels so far are in {partial}.")
            raise
        files.atomic_rename(partial, save)
    elif layout == _TEXT:
        yield (lambda _: None) if terminal.as_json else (lambda prediction: _say(terminal, prediction))
    else:
        try:
            yield _lines(sys.stdout, layout, top)
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)
            raise SystemExit(CLOSED_PIPE) from None


def _say(terminal: Terminal, prediction: Prediction) -> None:
    terminal.say(prediction.image, "bold")
    if prediction.error:
        terminal.say(f"  {prediction.error}", "red")
    for guess in prediction.top:
        terminal.say(f"  {guess.probability:7.2%}  {guess.label}")


def _record(prediction: Prediction) -> dict[str, Any]:
    if prediction.error:
        return {"image": prediction.image, "error": prediction.error}
    return {"image": prediction.image, "top": list(map(vars, prediction.top))}


def _lines(stream: TextIO, layout: str, top: int) -> Write:
    if layout == _JSON_LINES:
        return lambda prediction: print(json.dumps(_record(prediction)), file=stream)
    table = csv.writer(stream, lineterminator="\n")
    ranked = [f"{name}_{rank}" for rank in range(1, top + 1) for name in ("label", "index", "probability")]
    table.writerow(["image", *ranked, "error"])

    def as_text(text: str) -> str:
        return formatting.cell(formatting.printable(text) if stream.isatty() else text)

    def write(prediction: Prediction) -> None:
        cells = [c for g in prediction.top for c in (as_text(g.label), g.index, f"{g.probability:.6g}")]
        table.writerow(
            [as_text(prediction.image), *(cells or [""] * len(ranked)), as_text(prediction.error or "")]
        )

    return write
