"""`pipe build`."""

from pipeline.engines.registry import precisions_on
from stages import build
from stages.cli.bundle_output import finish_with_artifacts
from stages.cli.common_options import BUNDLE_OPTIONS, CALIBRATION_DATA, open_context
from stages.cli.terminal import Terminal
from stages.common.declarations import OptionValues, options_of
from stages.common.options import DEVICE, FEATURES, PRECISION, BuildOptions, RunOptions, device_for, one

OPTIONS = (
    BUNDLE_OPTIONS
    | CALIBRATION_DATA
    | options_of(RunOptions).only("batch_size", "input_type")
    | PRECISION.variant(choices=lambda: precisions_on("trt", "cuda"))
    | DEVICE.variant(help="The GPU to build for.", choices=(), metavar="cuda[:N]", single=True)
    | options_of(BuildOptions)
    | FEATURES
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Build TensorRT engines.

    Example: pipe build --precision fp16 --batch-size 1,32
    """
    options = values.build(RunOptions)
    context = open_context(terminal, values)
    gpu = device_for("trt", one("--device", options.devices))
    artifacts = build.build(
        context, options.precisions, options.batch_sizes, gpu, options.input_types, features=values[FEATURES]
    )
    finish_with_artifacts(terminal, context.bundle, artifacts)
