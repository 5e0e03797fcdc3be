"""`pipe bench`."""

from stages import bench
from stages.cli.benchmark_output import print_benchmark
from stages.cli.common_options import BUNDLE_OPTIONS, SAVE, VERBOSE, open_context, require_writable
from stages.cli.terminal import Terminal
from stages.common.declarations import OptionValues, options_of
from stages.common.options import BuildOptions, DataOptions, RowFilter, RunOptions, Timing

OPTIONS = (
    BUNDLE_OPTIONS | options_of(DataOptions, RunOptions, RowFilter, Timing, BuildOptions) | SAVE | VERBOSE
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Measure accuracy, latency and throughput, and recommend the file to ship.

    --feed and the runtime flags take comma-separated lists, and each combination is a row.

    Example: pipe bench --data photos --engine torch,ort --batch-size 1,32
    """
    run_options = values.build(RunOptions)
    timing = values.build(Timing)
    row_filter = values.build(RowFilter)
    require_writable(values)
    context = open_context(terminal, values)
    outcome = bench.bench(context, run_options, timing, row_filter)
    print_benchmark(terminal, context.bundle, outcome, values[SAVE], verbose=values[VERBOSE])
