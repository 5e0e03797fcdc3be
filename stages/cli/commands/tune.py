"""`pipe tune`."""

from pipeline import formatting
from pipeline.bundle.store import Bundle
from pipeline.results.records import Row
from pipeline.results.tuning import Tuning
from stages import tune
from stages.cli import advice, tables
from stages.cli.benchmark_output import describe_estimate
from stages.cli.common_options import BUNDLE_OPTIONS, open_context
from stages.cli.terminal import Terminal
from stages.common.declarations import OptionValues, options_of
from stages.common.options import BuildOptions, DataOptions, RunOptions, TuneOptions

_SEARCHED = options_of(RunOptions)
OPTIONS = (
    BUNDLE_OPTIONS
    | options_of(DataOptions, TuneOptions, BuildOptions)
    | _SEARCHED.varying(*_SEARCHED.names, shown_default=None)
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Find and store the fastest configuration on this machine that keeps the accuracy.

    It searches engine, precision, batch size, threads, streams, input type and feed. Each of those flags
    takes a comma-separated list, which limits the search.

    Example: pipe tune --objective throughput --max-latency 50
    """
    run_options = values.build(RunOptions)
    tune_options = values.build(TuneOptions)
    context = open_context(terminal, values)
    _print_tuning(terminal, context.bundle, tune.tune(context, run_options, tune_options))
    advice.next_steps(terminal, context.bundle)


def _print_tuning(terminal: Terminal, bundle: Bundle, tuning: Tuning) -> None:
    terminal.fields |= {"bundle": str(bundle.path), "tuning": tuning.to_json()}
    config = tuning.config
    terminal.say()
    terminal.show(tables.of_trials(tuning.trials, Row.of(config, tuning.feed).id))
    terminal.say(
        "Each configuration was timed against the best so far. Rates from different rounds are not directly "
        "comparable.",
        "dim",
    )

    parts = [str(config), f"batch {config.batch_size}"]
    if config.device.kind == "cpu":
        parts.append(f"{config.streams} stream(s) of {config.threads_per_stream} thread(s)")
    elif config.streams > 1:
        parts.append(f"{config.streams} streams")
    if config.nhwc:
        parts.append("NHWC")
    parts.append(f"{config.input_type} input from the {tuning.feed} feed")
    terminal.say()
    terminal.say(f"Best for {tuning.objective}: {', '.join(parts)}.", "bold")
    throughput = formatting.figure(tuning.fed_images_per_s)
    latency = formatting.figure(tuning.latency_ms["p50"])
    terminal.say(f"{throughput} images/s end-to-end, and {latency} ms per batch.")
    estimate = tuning.judgement
    if estimate:
        terminal.say(f"It {describe_estimate(estimate)}, on {estimate['images']:,} validation images.")
