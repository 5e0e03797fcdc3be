"""The options that change a model's preprocessing."""

from typing import Any

from pipeline.images.preprocessing import CHANNEL_ORDERS, INTERPOLATIONS, RESIZE_MODES
from stages.common import option_kinds as kinds
from stages.common.declarations import Group, Option
from stages.common.option_kinds import REAL, WORD


class Bounds(kinds.PerChannel):
    """A low and a high number. It is parsed as a channel's values are, and Preprocess checks it."""

    annotation = "Sequence[float] | str"
    metavar = "LOW,HIGH"

    def from_python(self, name: str, value: Any) -> tuple[float, ...] | None:
        bounds = super().from_python(name, value)
        return tuple(map(float, bounds)) if bounds else None


PREPROCESSING = {
    "size": Option(kinds.ImageSize(), "The model's input size.", Group.PREPROCESSING),
    "resize": Option(WORD, "How an image is fitted to that size.", Group.PREPROCESSING, choices=RESIZE_MODES),
    "crop_fraction": Option(REAL, "The input size divided by the resized size.", Group.PREPROCESSING),
    "interpolation": Option(WORD, "The resize filter.", Group.PREPROCESSING, choices=INTERPOLATIONS),
    "mean": Option(kinds.PerChannel(), "The mean to subtract from each channel.", Group.PREPROCESSING),
    "std": Option(kinds.PerChannel(), "The standard deviation to divide by.", Group.PREPROCESSING),
    "channel_order": Option(WORD, "The model's channel order.", Group.PREPROCESSING, choices=CHANNEL_ORDERS),
    "pixel_range": Option(
        kinds.PixelRange(), "The largest pixel value, before --mean and --std apply.", Group.PREPROCESSING
    ),
    "value_range": Option(
        Bounds(), "The values of 16-bit and float images that become black and white.", Group.PREPROCESSING
    ),
}
"""The fields of PreprocessChanges."""
