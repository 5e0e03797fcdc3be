"""The commands that measure a model."""

from stages import bench, tune
from stages.bench import ranks
from stages.cli import advice, flags, render
from stages.cli.benchmark_output import print_benchmark
from stages.cli.flags import (
    BundleFlags,
    DataFlags,
    MakeFlags,
    RunFlags,
    SelectionFlags,
    TimingFlags,
    TuneFlags,
    require_writable,
)
from stages.cli.terminal import Terminal
from stages.common.context import Context
from stages.common.inputs import Inputs


def tune_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    tuning: TuneFlags,
    data: DataFlags,
    running: RunFlags,
    make: MakeFlags,
) -> None:
    """Find and store the fastest setting here that keeps the accuracy.

    It searches engine, precision, batch size, threads, streams, input type and feed. Each of those flags
    takes a comma list, which limits the search.

    Example: pipe tune --objective throughput --max-latency 50
    """
    named, options = running.options(), tuning.options()
    context = Context(inputs=Inputs(data.options(), make.options()), bundle=bundle.open(terminal))
    render.tuning(terminal, context.bundle, tune.tune(context, named, options))
    advice.next_steps(terminal, context.bundle)


def bench_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    data: DataFlags,
    running: RunFlags,
    timing: TimingFlags,
    selection: SelectionFlags,
    strict: flags.Strict = False,
    make: MakeFlags,
    save: flags.Save = None,
) -> None:
    """Measure accuracy, latency and throughput, and name the file to ship.

    --feed and the flags from --engine to --cuda-graphs take comma lists.

    Example: pipe bench --data photos --engine torch,ort --batch-size 1,32
    """
    options, timing_options, chosen = running.options(), timing.options(), selection.options(strict=strict)
    require_writable(save)
    context = Context(inputs=Inputs(data.options(), make.options()), bundle=bundle.open(terminal))
    print_benchmark(
        terminal,
        context.bundle,
        bench.bench(context, options, timing_options, chosen),
        save,
    )


def eval_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    data: DataFlags,
    running: RunFlags,
    selection: SelectionFlags,
    make: MakeFlags,
    save: flags.Save = None,
) -> None:
    """Measure accuracy and loss alone, in bench's rows.

    Under torchrun, the ranks share the images out.

    Example: pipe eval --data photos --engine ort --precision fp32,int8
    """
    options, chosen = running.options(), selection.options()
    require_writable(save)
    with ranks.joined() as team:
        context = Context(inputs=Inputs(data.options(), make.options()), bundle=bundle.open(terminal))
        outcome = bench.evaluate(context, options, chosen, team)
    if team.dist.is_rank0:
        print_benchmark(terminal, context.bundle, outcome, save)
