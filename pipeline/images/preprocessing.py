"""How an image becomes a model's input. Every feed takes its geometry and arithmetic from here."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import BadInput, flag_of, require_choice

RESIZE_MODES = ("crop", "squash", "pad")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
CHANNEL_ORDERS = ("rgb", "bgr")
MAX_SIDE = 8192
FLOAT32 = "float32"
UINT8 = "uint8"
INPUT_TYPES = (FLOAT32, UINT8)
"""A model takes normalized NCHW floats, or RGB bytes in NHWC order that it normalizes itself."""

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
ValueRange = tuple[float, float]


class CropAxis(NamedTuple):
    """One axis of an image: its length after the resize, and where the centre crop starts.

    A negative start means padding. The fields are integers, or integer nodes of a DALI graph.
    """

    resized: Any
    start: Any


@dataclass(frozen=True)
class Preprocess:
    size: tuple[int, int]
    """Height and width."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: str = "crop"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    channel_order: str = "rgb"
    """The order of the model's input channels, and so of `mean` and `std`."""
    pixel_range: int = 1
    """Pixels are scaled to 0..pixel_range before mean and std apply."""
    value_range: ValueRange | None = None
    """The values of a 16-bit or float image that become black and white."""

    def __post_init__(self) -> None:
        require_choice("--resize", self.resize, RESIZE_MODES)
        require_choice("--interpolation", self.interpolation, INTERPOLATIONS)
        require_choice("--channel-order", self.channel_order, CHANNEL_ORDERS)
        require_choice("--pixel-range", str(self.pixel_range), ("1", "255"))
        if len(self.size) != 2 or not all(type(side) is int and 1 <= side <= MAX_SIDE for side in self.size):
            raise BadInput(f"--size takes sides from 1 to {MAX_SIDE} pixels, as in 224 or 240x320.")
        if not 0.1 <= self.crop_fraction <= 2:
            raise BadInput(f"--crop-fraction {self.crop_fraction:g} is out of range. Use one such as 0.875.")
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) != 3 or not all(map(math.isfinite, values)):
                raise BadInput(f"{flag} takes three numbers, one for each channel, as in 0.5,0.5,0.5.")
        if self.value_range is not None and not _is_range(self.value_range):
            raise BadInput("--value-range takes a lower and then a higher number, as in 0,4095 or -1000,400.")
        if min(self.std) <= 0:
            raise BadInput("--std must be above zero for every channel.")
        if max(self.mean) > self.pixel_range:
            raise BadInput(
                f"--mean {max(self.mean):g} lies outside pixels of 0..{self.pixel_range}. "
                "For a mean and std in grey levels, add --pixel-range 255."
            )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Preprocess":
        tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("size", "mean", "std")}
        if fields.get("value_range") is not None:
            tuples["value_range"] = tuple(fields["value_range"])
        return cls(**fields | tuples)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are set, so that a bundle without the newer ones stays in format 1."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @staticmethod
    def fraction_for(side: int, frame: int) -> float:
        """Return the crop fraction for which `frame_size` rounds down to exactly `frame`."""
        fraction = side / frame
        return fraction if math.floor(side / fraction) == frame else math.nextafter(fraction, 0)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (3, *self.size)

    @property
    def frame_size(self) -> tuple[int, int]:
        """The height and width that an image is resized to fit, before the centre crop."""
        height, width = self.size
        return math.floor(height / self.crop_fraction), math.floor(width / self.crop_fraction)

    def batch_shape(self, count: int, input_type: str) -> tuple[int, ...]:
        return (count, *self.size, 3) if input_type == UINT8 else (count, *self.shape)

    def axes(
        self, height: Any, width: Any, maximum: Callable[[Any, Any], Any] = max
    ) -> tuple[CropAxis, CropAxis]:
        """Return the resize and crop for the rows and the columns of an image, rounded as torchvision does.

        It is integer arithmetic with no branch on the sides, so that a DALI graph can run it too.
        """
        frame_height, frame_width = self.frame_size
        height_at_frame_width = height * frame_width // width
        width_at_frame_height = width * frame_height // height
        if self.resize == "crop":
            resized_height = maximum(height_at_frame_width, frame_height)
            resized_width = maximum(width_at_frame_height, frame_width)
        elif self.resize == "pad":  # -maximum(-a, -b) is the minimum
            resized_height = maximum(-maximum(-height_at_frame_width, -frame_height), 1)
            resized_width = maximum(-maximum(-width_at_frame_height, -frame_width), 1)
        else:  # the product with 0 makes a graph node of the constant, if the side is one
            resized_height = height * 0 + frame_height
            resized_width = width * 0 + frame_width

        def center_crop(resized: Any, crop: int) -> CropAxis:
            excess = maximum(resized - crop, 0)
            padding = maximum(crop - resized, 0)
            half = excess // 2
            return CropAxis(resized, half + (excess & half & 1) - padding // 2)  # a half rounds to even

        return center_crop(resized_height, self.size[0]), center_crop(resized_width, self.size[1])

    @property
    def may_pad(self) -> bool:
        return self.resize == "pad" or self.crop_fraction > 1

    @property
    def pad_color(self) -> tuple[int, ...]:
        """The mean colour as RGB, which the model sees as zero."""
        color = tuple(max(0, round(mean * 255 / self.pixel_range)) for mean in self.mean)
        return color[::-1] if self.channel_order == "bgr" else color

    def mean_std_255(self) -> tuple[Floats, Floats]:
        """Return the mean and std for pixels of 0..255."""
        scale = 255 / self.pixel_range
        return np.array(self.mean, np.float32) * scale, np.array(self.std, np.float32) * scale

    def normalize(self, pixels: Pixels, out: Floats | None = None) -> Floats:
        """Convert RGB bytes (NHWC) to the model's input (NCHW)."""
        ordered = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        mean, std = self.mean_std_255()
        images = np.empty((len(pixels), 3, *pixels.shape[1:3]), np.float32) if out is None else out
        images[:] = ordered.transpose(0, 3, 1, 2)
        images -= mean[:, None, None]
        images /= std[:, None, None]
        return images

    def flags(self) -> dict[str, str]:
        """Return each field as the flag and value that set it."""
        return {
            name: f"{flag_of(name)} {_format_value(name, value)}" for name, value in self.to_json().items()
        }


def _is_range(bounds: tuple[float, ...]) -> bool:
    return len(bounds) == 2 and 0 < bounds[1] - bounds[0] < math.inf


def format_range(value_range: ValueRange) -> str:
    return ",".join(f"{bound:.15g}" for bound in value_range)


def _format_value(name: str, value: Any) -> str:
    if name == "value_range":
        return format_range(value)
    if isinstance(value, str):
        return value
    if name == "size":
        height, width = value
        return str(height) if height == width else f"{height}x{width}"
    if name == "crop_fraction" and float(f"{value:g}") != value:  # if rounded, it may give another frame size
        return repr(value)
    numbers = value if isinstance(value, tuple) else (value,)
    return ",".join(f"{number:g}" for number in numbers)


IMAGENET = Preprocess((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop_fraction=0.875)


@dataclass(frozen=True)
class PreprocessChanges:
    """The preprocessing flags that the user gave."""

    size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: str | None = None
    crop_fraction: float | None = None
    interpolation: str | None = None
    channel_order: str | None = None
    pixel_range: int | None = None
    value_range: ValueRange | None = None

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def apply(self, base: Preprocess) -> Preprocess:
        """Return `base` with these changes. An unchanged mean or std follows a new range or channel order."""
        scale = (self.pixel_range or base.pixel_range) / base.pixel_range
        swaps_channels = self.channel_order not in (None, base.channel_order)

        def convert(values: tuple[float, ...]) -> tuple[float, ...]:
            scaled = tuple(value * scale for value in values)
            return scaled[::-1] if swaps_channels else scaled

        implied: dict[str, Any] = {"mean": convert(base.mean), "std": convert(base.std)}
        if self.resize in ("squash", "pad") and self.resize != base.resize:
            implied["crop_fraction"] = 1.0  # whoever asks for these wants the whole image
        return replace(base, **implied | self.as_dict())
