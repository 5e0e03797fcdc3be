"""`pipe predict`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.errors import require_range
from stages import predict
from stages.cli import flags, predictions
from stages.cli.flags import (
    DataFlags,
    MakeFlags,
    RunFlags,
    require_writable,
)
from stages.cli.terminal import Terminal
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import one


def predict_command(
    terminal: Terminal,
    *,
    paths: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    bundle: flags.BundleOption = None,
    top: Annotated[int, flags.option("N", "How many labels to print. Default: 5.")] = 5,
    format: Annotated[
        str | None, flags.option("FORMAT", "text, jsonl or csv. Default: by --save's suffix.")
    ] = None,
    save: Annotated[Path | None, flags.option("FILE", "Write to this file, as the labels come.")] = None,
    running: RunFlags,
    feed: flags.Feed = None,
    workers: flags.Workers = None,
    data: flags.DatasetSplits = None,
    make: MakeFlags,
) -> None:
    """Print each image's top labels, with probabilities.

    Unless told otherwise, it runs on ONNX Runtime in fp32, or for many images as `pipe tune` found best.

    Example: pipe predict cat.jpg holiday/ --top 3 --save labels.csv
    """
    data_options = DataFlags(data, feed=feed, workers=workers).options()
    require_range("--top", top, 1)
    one("--feed", data_options.feeds)
    require_writable(save)
    layout = predictions.layout_for(format, save, as_json=terminal.as_json)
    named, images = running.one_config(), predict.ImagePaths(paths)
    context = Context(
        inputs=Inputs(data_options, make.options()), bundle=terminal.about(predict.choose_bundle(bundle))
    )
    way = predict.choose_config(context, named, images)
    terminal.fields |= {
        "engine": way.config.engine,
        "precision": way.config.precision,
        "device": str(way.config.device),
        "tuned": way.tuned,
    }
    top = min(top, context.bundle.manifest.architecture.classes)
    predictions.show(terminal, predict.predict(context, images, way, top), images.count, top, layout, save)
