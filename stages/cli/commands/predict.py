"""`pipe predict`. Predictions are written as they come, as text, JSON Lines or CSV."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from pipeline import events, formatting
from pipeline.errors import BadInput, require_choice, require_range
from pipeline.runtime.predictions import Prediction
from stages import predict
from stages.cli.common_options import BUNDLE, SAVE, argument, inputs_from, require_writable
from stages.cli.terminal import CLOSED_PIPE, Terminal, discard
from stages.common import outputs
from stages.common.column_options import COLUMNS
from stages.common.context import Context
from stages.common.declarations import Group, Option, OptionSet, OptionValues, options_of
from stages.common.option_kinds import INTEGER, WORD, FilePaths
from stages.common.options import SKIP_BAD, BuildOptions, DataOptions, RunOptions, one

_TEXT, _JSON_LINES, _CSV = _FORMATS = ("text", "jsonl", "csv")
_FORMAT_OF_SUFFIX = {".jsonl": _JSON_LINES, ".csv": _CSV}

IMAGES = argument(
    FilePaths(), "IMAGE...", "Image files, folders of them, or tar, zip or Parquet files.", required=True
)
TOP = Option(INTEGER, "How many labels to print.", Group.OUTPUT, "top", default=5)
FORMAT = Option(
    WORD,
    "The output format.",
    Group.OUTPUT,
    "format",
    choices=_FORMATS,
    shown_default="from --save's suffix",
)
OPTIONS = (
    OptionSet(IMAGES, BUNDLE, TOP, FORMAT, SAVE.variant(help="Write the predictions to this file."))
    | OptionSet(SKIP_BAD.variant(help="Go on past a damaged or missing shard."))
    | options_of(RunOptions).with_single_values()
    | options_of(DataOptions).only("feed", "workers").with_single_values()
    | options_of(DataOptions).only("data", *COLUMNS).all_hidden()
    | options_of(BuildOptions).all_hidden()
)

Writer = Callable[[Prediction], None]


def command(terminal: Terminal, values: OptionValues) -> None:
    """Print each image's top labels, with probabilities.

    By default it runs on ONNX Runtime in fp32. For many images it uses the result of `pipe tune`, if any.

    Example: pipe predict cat.jpg holiday/ --top 3 --save predictions.csv
    """
    inputs = inputs_from(values)
    save = values[SAVE]
    require_range("--top", values[TOP], 1)
    one("--feed", inputs.data_options.feeds)
    require_writable(values)
    output_format = _choose_format(values[FORMAT], save, as_json=terminal.as_json)
    named_config = values.build(RunOptions).config_if_named()
    images = predict.ImagePaths(
        values[IMAGES], inputs.data_options.columns, skip_bad=inputs.data_options.skip_bad
    )

    context = Context(terminal.about(predict.choose_bundle(values[BUNDLE])), inputs)
    chosen = predict.choose_config(context, named_config, images)
    terminal.fields |= {
        "engine": chosen.config.engine,
        "precision": chosen.config.precision,
        "device": str(chosen.config.device),
        "tuned": chosen.tuned,
    }
    top = min(values[TOP], context.bundle.manifest.architecture.classes)
    predictions: Iterable[Prediction] = predict.predict(context, images, chosen, top)
    if save:
        predictions = events.track(predictions, "Labelling", images.count)
    _write_predictions(terminal, predictions, output_format, top, save)


def _choose_format(name: str | None, save: Path | None, *, as_json: bool) -> str:
    suffix = save.suffix.lower() if save else ""
    output_format = name or _FORMAT_OF_SUFFIX.get(suffix, _TEXT)
    require_choice("--format", output_format, _FORMATS)
    if save and output_format == _TEXT:
        raise BadInput(f"Cannot tell the format of {save}. End its name in .jsonl or .csv, or give --format.")
    if as_json and not save and output_format != _TEXT:
        raise BadInput(
            f"--json and --format {output_format} both write to standard output. Add --save, or drop one."
        )
    return output_format


def _write_predictions(
    terminal: Terminal, predictions: Iterable[Prediction], output_format: str, top: int, save: Path | None
) -> None:
    """Write every prediction, and then raise BadInput if any image could not be read."""
    json_records: list[Any] = []
    terminal.fields["predictions"] = json_records
    first_error = None
    labelled = 0
    unreadable = 0
    with _open_writer(terminal, output_format, top, save) as write:
        for prediction in predictions:
            write(prediction)
            if terminal.as_json:
                json_records.append(_to_json(prediction))
            if prediction.error:
                first_error = first_error or prediction.error
                unreadable += 1
            else:
                labelled += 1
    if save:
        terminal.say(f"Labelled {labelled:,} image(s) into {save}.")
    if unreadable > 1:
        raise BadInput(f"{unreadable:,} images could not be read. {first_error}")
    if first_error:
        raise BadInput(first_error)


@contextmanager
def _open_writer(terminal: Terminal, output_format: str, top: int, save: Path | None) -> Iterator[Writer]:
    if save:
        with outputs.streaming(save) as file:
            yield _line_writer(file, output_format, top)
    elif output_format != _TEXT:
        try:
            yield _line_writer(sys.stdout, output_format, top)
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)
            raise SystemExit(CLOSED_PIPE) from None
    elif terminal.as_json:
        yield lambda _: None
    else:
        yield partial(_print_prediction, terminal)


def _print_prediction(terminal: Terminal, prediction: Prediction) -> None:
    terminal.say(prediction.image, "bold")
    if prediction.error:
        terminal.say(f"  {prediction.error}", "red")
    for score in prediction.top:
        terminal.say(f"  {score.probability:7.2%}  {score.label}")


def _to_json(prediction: Prediction) -> dict[str, Any]:
    if prediction.error:
        return {"image": prediction.image, "error": prediction.error}
    return {"image": prediction.image, "top": [vars(score) for score in prediction.top]}


def _line_writer(stream: TextIO, output_format: str, top: int) -> Writer:
    if output_format == _JSON_LINES:
        return lambda prediction: print(json.dumps(_to_json(prediction)), file=stream)
    return _csv_writer(stream, top)


def _csv_writer(stream: TextIO, top: int) -> Writer:
    table = csv.writer(stream, lineterminator="\n")
    headings = [f"{name}_{rank}" for rank in range(1, top + 1) for name in ("label", "index", "probability")]
    table.writerow(["image", *headings, "error"])

    def escape(text: str) -> str:
        return formatting.cell(formatting.printable(text) if stream.isatty() else text)

    def write(prediction: Prediction) -> None:
        cells: list[object] = []
        for score in prediction.top:
            cells += (escape(score.label), score.index, f"{score.probability:.6g}")
        if not cells:
            cells = [""] * len(headings)
        table.writerow([escape(prediction.image), *cells, escape(prediction.error or "")])

    return write
