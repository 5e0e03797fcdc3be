"""`pipe predict`. Predictions are written as they come, as text, JSON Lines or CSV."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pipeline import events, formatting
from pipeline.errors import BadInput, require_choice, require_range
from pipeline.images import reading
from stages import predict
from stages.cli.common_options import BUNDLE, SAVE, argument, inputs_from, require_writable
from stages.cli.terminal import CLOSED_PIPE, Terminal, discard
from stages.common import outputs
from stages.common.column_options import COLUMNS
from stages.common.context import Context
from stages.common.declarations import Group, Option, OptionSet, OptionValues, options_of
from stages.common.option_kinds import INTEGER, PATH, WORD, FilePaths
from stages.common.options import FEATURES, SKIP_BAD, BuildOptions, DataOptions, RunOptions, one
from stages.predict import Answer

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
WITH_FEATURES = FEATURES.variant(
    help="Also give each image's features, the input of the model's last layer.", group=Group.OUTPUT
)
HEAT_MAP = Option(
    PATH, "Save a picture of where the model looked, for each image.", Group.OUTPUT, "heat_map", metavar="DIR"
)
OPTIONS = (
    OptionSet(IMAGES, BUNDLE, TOP, FORMAT, SAVE.variant(help="Write the predictions to this file."))
    | OptionSet(WITH_FEATURES, HEAT_MAP)
    | OptionSet(SKIP_BAD.variant(help="Go on past a damaged or missing shard."))
    | options_of(RunOptions).with_single_values()
    | options_of(DataOptions).only("feed", "workers").with_single_values()
    | options_of(DataOptions).only("data", *COLUMNS).all_hidden()
    | options_of(BuildOptions).all_hidden()
)

Writer = Callable[[Answer], None]


def command(terminal: Terminal, values: OptionValues) -> None:
    """Print each image's top labels, with probabilities.

    By default it runs on ONNX Runtime in fp32. For many images it uses the result of `pipe tune`, if any.
    After `pipe threshold`, it says whether each answer is accepted.

    Example: pipe predict cat.jpg holiday/ --top 3 --save predictions.csv
    """
    inputs = inputs_from(values)
    save = values[SAVE]
    require_range("--top", values[TOP], 1)
    one("--feed", inputs.data_options.feeds)
    require_writable(values)
    output_format = _choose_format(values[FORMAT], save, as_json=terminal.as_json)
    extras = predict.Extras(values[WITH_FEATURES], values[HEAT_MAP])
    _check_extras(extras, is_text=output_format == _TEXT and not terminal.as_json)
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
    answers: Iterable[Answer] = predict.predict(context, images, chosen, top, extras)
    if save:
        answers = events.track(answers, "Labelling", images.count)
    feature_count = context.artifacts.with_features(chosen.config).features if extras.features else 0
    columns = _Columns(
        top, context.bundle.manifest.threshold is not None, bool(extras.heat_maps), feature_count
    )
    _write_answers(terminal, answers, output_format, columns, save)


class _Columns(NamedTuple):
    """What a line of CSV has."""

    top: int
    accepted: bool
    heat_map: bool
    features: int


def _check_extras(extras: predict.Extras, *, is_text: bool) -> None:
    if extras.features and is_text:
        raise BadInput("--features gives hundreds of numbers for each image. Add --json, or --save FILE.csv.")
    folder = extras.heat_maps
    if folder and (folder.is_file() or (folder.suffix.lower() in reading.SUFFIXES and not folder.is_dir())):
        raise BadInput(f"--heat-map takes a folder for the pictures, and not a file such as {folder}.")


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


def _write_answers(
    terminal: Terminal, answers: Iterable[Answer], output_format: str, columns: _Columns, save: Path | None
) -> None:
    """Write every answer, and then raise BadInput if any image could not be read."""
    json_records: list[Any] = []
    terminal.fields["predictions"] = json_records
    first_error = None
    labelled = 0
    rejected = 0
    unreadable = 0
    with _open_writer(terminal, output_format, columns, save) as write:
        for answer in answers:
            write(answer)
            if terminal.as_json:
                json_records.append(_to_json(answer))
            if answer.prediction.error:
                first_error = first_error or answer.prediction.error
                unreadable += 1
            else:
                labelled += 1
                rejected += answer.prediction.accepted is False
    if save:
        remark = f" {rejected:,} of the answers are not accepted." if columns.accepted else ""
        terminal.say(f"Labelled {labelled:,} image(s) into {save}.{remark}")
    if unreadable > 1:
        raise BadInput(f"{unreadable:,} images could not be read. {first_error}")
    if first_error:
        raise BadInput(first_error)


@contextmanager
def _open_writer(
    terminal: Terminal, output_format: str, columns: _Columns, save: Path | None
) -> Iterator[Writer]:
    if save:
        with outputs.streaming(save) as file:
            yield _line_writer(file, output_format, columns)
    elif output_format != _TEXT:
        try:
            yield _line_writer(sys.stdout, output_format, columns)
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)
            raise SystemExit(CLOSED_PIPE) from None
    elif terminal.as_json:
        yield lambda _: None
    else:
        yield partial(_print_answer, terminal)


def _print_answer(terminal: Terminal, answer: Answer) -> None:
    prediction = answer.prediction
    terminal.say(prediction.image, "bold")
    if prediction.error:
        terminal.say(f"  {prediction.error}", "red")
    for score in prediction.top:
        terminal.say(f"  {score.probability:7.2%}  {score.label}")
    if prediction.accepted:
        terminal.say("  Accepted.", "green")
    elif prediction.reason:
        terminal.say(f"  Not accepted: {prediction.reason}.", "yellow")
    if answer.heat_map:
        terminal.say(f"  The heat map is {answer.heat_map}", "dim")


def _to_json(answer: Answer) -> dict[str, Any]:
    prediction = answer.prediction
    if prediction.error:
        return {"image": prediction.image, "error": prediction.error}
    record = {
        "image": prediction.image,
        "top": [vars(score) for score in prediction.top],
        "accepted": prediction.accepted,
        "reason": prediction.reason,
        "heat_map": str(answer.heat_map) if answer.heat_map else None,
        "features": None if answer.features is None else answer.features.tolist(),
    }
    return {key: value for key, value in record.items() if value is not None}


def _line_writer(stream: TextIO, output_format: str, columns: _Columns) -> Writer:
    if output_format == _JSON_LINES:
        return lambda answer: print(json.dumps(_to_json(answer)), file=stream)
    return _csv_writer(stream, columns)


def _csv_writer(stream: TextIO, columns: _Columns) -> Writer:
    table = csv.writer(stream, lineterminator="\n")
    ranks = range(1, columns.top + 1)
    ranked = [f"{name}_{rank}" for rank in ranks for name in ("label", "index", "probability")]
    later = ["accepted", "reason"] if columns.accepted else []
    later += ["heat_map"] if columns.heat_map else []
    later += [f"feature_{index}" for index in range(columns.features)]
    table.writerow(["image", *ranked, "error", *later])

    def escape(text: str) -> str:
        return formatting.cell(formatting.printable(text) if stream.isatty() else text)

    def write(answer: Answer) -> None:
        prediction = answer.prediction
        if prediction.error:
            table.writerow(
                [escape(prediction.image), *[""] * len(ranked), escape(prediction.error), *[""] * len(later)]
            )
            return
        cells: list[object] = [escape(prediction.image)]
        for score in prediction.top:
            cells += (escape(score.label), score.index, f"{score.probability:.6g}")
        cells.append("")
        if columns.accepted:
            cells += (int(bool(prediction.accepted)), prediction.reason)
        if answer.heat_map:
            cells.append(escape(str(answer.heat_map)))
        if answer.features is not None:
            cells += (f"{value:.6g}" for value in answer.features.tolist())
        table.writerow(cells)

    return write
