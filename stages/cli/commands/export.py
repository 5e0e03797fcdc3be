"""`pipe export`."""

from pipeline.precisions.registry import precisions_with_files
from stages import export
from stages.cli.bundle_output import finish_with_artifacts
from stages.cli.common_options import BUNDLE_OPTIONS, CALIBRATION_DATA, open_context
from stages.cli.terminal import Terminal
from stages.common.declarations import Group, OptionValues, options_of
from stages.common.options import FEATURES, BuildOptions, RunOptions

OPTIONS = (
    BUNDLE_OPTIONS
    | CALIBRATION_DATA
    | options_of(RunOptions)
    .only("precision", "input_type")
    .varying("precision", choices=precisions_with_files)
    | options_of(BuildOptions).without_group(Group.TENSORRT)
    | FEATURES
)


def command(terminal: Terminal, values: OptionValues) -> None:
    """Write ONNX files, and check their accuracy.

    Each is compared with the original model, and int8 must keep the accuracy budget.

    Example: pipe export --precision fp16,int8 --calibration photos/train
    """
    options = values.build(RunOptions)
    context = open_context(terminal, values)
    artifacts = export.export(context, options.precisions, options.input_types, features=values[FEATURES])
    finish_with_artifacts(terminal, context.bundle, artifacts)
