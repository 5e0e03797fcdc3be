"""`pipe load`."""

from stages import load
from stages.cli import advice
from stages.cli.bundle_output import print_bundle
from stages.cli.common_options import argument
from stages.cli.terminal import Terminal
from stages.common.declarations import OptionValues, options_of
from stages.common.option_kinds import LOCATION

SOURCE = argument(
    LOCATION,
    "SOURCE",
    "timm/NAME, torchvision/NAME, hf/ORG/NAME, my_net.py:Net, or a checkpoint, .pt2 or ONNX file.",
    required=True,
)
OPTIONS = options_of(load.LoadOptions) | SOURCE


def command(terminal: Terminal, values: OptionValues) -> None:
    """Make a bundle from a published model, a checkpoint, your own class or an ONNX file.

    Example: pipe load best.pth --arch resnet50 --labels classes.txt --size 224
    """
    bundle = load.load(values[SOURCE], values.build(load.LoadOptions))
    print_bundle(terminal, bundle)
    advice.next_steps(terminal, bundle)
