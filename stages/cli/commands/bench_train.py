"""`pipe bench-train`."""

from dataclasses import asdict
from pathlib import Path

from pipeline.data.sources import FAKE
from pipeline.formatting import figure, times
from stages import bench_train
from stages.cli.common_options import SAVE, require_writable
from stages.cli.tables import Column
from stages.cli.terminal import Terminal
from stages.cli.timing_output import print_rows, save_and_print_heading
from stages.common.column_options import COLUMNS
from stages.common.declarations import OptionSet, OptionValues, options_of
from stages.common.options import DATA
from stages.common.preprocess_options import PREPROCESSING
from stages.train.options import STEP_OPTIONS, TrainOptions

_TRAINING = (
    options_of(TrainOptions).only(
        "arch",
        "model_arg",
        "limit",
        "workers",
        "skip_bad",
        *COLUMNS,
        "batch_size",
        "precision",
        "device",
        "threads",
        "nproc",
    )
    | DATA.variant(shown_default=FAKE)
    | STEP_OPTIONS
    | OptionSet.named(PREPROCESSING)
)
OPTIONS = _TRAINING | options_of(bench_train.Trials) | SAVE


def command(terminal: Terminal, values: OptionValues) -> None:
    """Time training steps, split into data, forward, backward and update.

    Each combination of --feed and --layout is a row. --feed preloaded repeats one batch that is already on
    the device, which is also what happens with no --data.

    Example: pipe bench-train --arch resnet50 --data imagenet --feed dali,preloaded --layout nhwc,nchw
    """
    trials = values.build(bench_train.Trials)
    options = values.only(_TRAINING).build(TrainOptions, data=values[DATA] or FAKE)
    require_writable(values)
    speed = bench_train.bench_train(options, trials)
    if speed:  # under torchrun, only rank 0 has it
        _print_speed(terminal, speed, values[SAVE])


def _print_speed(terminal: Terminal, speed: bench_train.TrainingSpeed, save: Path | None) -> None:
    save_and_print_heading(terminal, asdict(speed), save)
    key_columns = [Column("feed", lambda row: row.feed), Column("layout", lambda row: row.layout)]
    columns = [
        Column(">img/s", lambda row: figure(row.images_per_s)),
        Column(">step\nms", lambda row: figure(row.step_ms)),
        *(_phase_column(phase) for phase in speed.rows[0].phases_ms),
        Column(">steps", lambda row: f"{row.steps:,}"),
        Column(">test\nimg/s", lambda row: figure(row.test_images_per_s)),
        Column(">speed-up\n[95%]", lambda row: times(row.speedup)),
    ]
    print_rows(terminal, key_columns, columns, speed.rows)
    terminal.say(speed.sentence, "bold")


def _phase_column(phase: str) -> Column:
    return Column(f">{phase}\nms", lambda row: figure(row.phases_ms[phase] or None))
