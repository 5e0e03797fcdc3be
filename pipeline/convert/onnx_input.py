"""The input of an imported ONNX file, and the nodes that turn pipe's images into it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from pipeline import events
from pipeline.convert import simplify
from pipeline.convert.graph_scaling import first_reshape
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.models.capture import probing
from pipeline.onnx_io.contract import INPUT, TO_CHANNELS_LAST
from pipeline.onnx_io.graphs import Chain

_NUMPY_TYPES: dict[int, Any] = {
    TensorProto.FLOAT: np.float32,
    TensorProto.FLOAT16: np.float16,
    TensorProto.DOUBLE: np.float64,
    TensorProto.UINT8: np.uint8,
}
_MAX_FIXED_BATCH = 4096
_CHANNELS_LAST_PRODUCERS = ("tf", "tensorflow", "keras", "skl")


@dataclass(frozen=True)
class InputSpec:
    """The input of the original file. A dynamic axis is None."""

    name: str
    elem_type: int
    batch: int | None
    channels: int
    size: tuple[int | None, ...]
    layout: str
    """NCHW, NHWC, or NHW for grayscale."""
    flat_shape: tuple[int, ...] | None = None
    """The shape of one image, if it is laid flat in the order of `layout`."""

    @property
    def takes_bytes(self) -> bool:
        return self.elem_type == TensorProto.UINT8

    def convert(self, images: Floats) -> NDArray[Any]:
        """Convert NCHW RGB floats to this input. It is the reference for what `input_adapter` builds."""
        if self.channels == 1:
            images = probing.to_grayscale(images)
        if self.layout == "NHWC":
            images = images.transpose(0, 2, 3, 1)
        elif self.layout == "NHW":
            images = images[:, 0]
        if self.flat_shape:
            images = images.reshape(-1, *self.flat_shape)
        if self.takes_bytes:
            images = images.round()
        return np.ascontiguousarray(images, _NUMPY_TYPES[self.elem_type])


def input_spec(model: onnx.ModelProto, path: Path, size: tuple[int, int] | None) -> InputSpec:
    """Describe the model's input. `size` is the user's, which an input that is laid flat needs."""

    def not_a_classifier(cause: str) -> BadInput:
        return BadInput(
            f"{path} is not an image classifier: {cause}. "
            "pipe needs a model that takes one batch of images and returns class scores."
        )

    if len(model.graph.input) != 1:
        raise not_a_classifier(f"it has {len(model.graph.input)} inputs")
    info = model.graph.input[0]
    elem_type = info.type.tensor_type.elem_type
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in info.type.tensor_type.shape.dim]
    is_flat = _is_flat(shape[1:])
    has_image_rank = is_flat or len(shape) in (3, 4)
    if elem_type not in _NUMPY_TYPES or not has_image_rank or (shape[0] or 1) > _MAX_FIXED_BATCH:
        raise not_a_classifier(f"its input is {helper.printable_value_info(info)}")
    gray = InputSpec(info.name, elem_type, shape[0], channels=1, size=tuple(shape[1:]), layout="NHW")
    if is_flat:
        flat_shape = tuple(side for side in shape[1:] if side)
        channels, size = _flat_picture(math.prod(flat_shape), size, path)
        layout = "NCHW" if channels == 1 else _flat_color_layout(model, flat_shape, path)
        return replace(gray, channels=channels, size=size, layout=layout, flat_shape=flat_shape)
    if len(shape) == 3:
        return gray
    if shape[1] in (1, 3) or (shape[1] is None and shape[3] not in (1, 3)):
        return replace(gray, channels=shape[1] or 3, size=tuple(shape[2:]), layout="NCHW")
    if shape[3] in (1, 3):
        return replace(gray, channels=shape[3] or 3, size=tuple(shape[1:3]), layout="NHWC")
    raise not_a_classifier(f"its input {shape} has neither one channel nor three")


def input_adapter(
    graph: onnx.GraphProto, original_input: str, spec: InputSpec, preprocess: Preprocess
) -> list[onnx.NodeProto]:
    """Return the nodes that turn pipe's input into the original's."""
    chain = Chain(graph, INPUT, "input")
    if spec.channels == 1:
        chain.then("Conv", probing.LUMA)
    if spec.layout == "NHWC":
        chain.then("Transpose", perm=TO_CHANNELS_LAST)
    if spec.flat_shape or spec.layout == "NHW":
        chain.then("Reshape", np.array([-1, *(spec.flat_shape or preprocess.size)]))
    if spec.elem_type != TensorProto.FLOAT and not simplify.is_cast_before_use(graph, original_input):
        if spec.takes_bytes:
            chain.then("Add", np.array(0.5, np.float32))  # a cast rounds down
        chain.then("Cast", to=spec.elem_type)
    chain.end_as(original_input)
    return chain.nodes


def _is_flat(image_shape: list[int | None]) -> bool:
    """Whether it has one long axis, and at most a channel axis besides, as [784, 1] and [1024, 3] do."""
    long_axes = [side for side in image_shape if side not in (1, 3)]
    return len(long_axes) == 1 and None not in long_axes and image_shape.count(3) <= 1


def _flat_picture(values: int, size: tuple[int, int] | None, path: Path) -> tuple[int, tuple[int, int]]:
    """Return the channels and the size of the picture that has this many values."""
    squares = []
    for channels, kind in ((1, "grayscale"), (3, "color")):
        if size and channels * math.prod(size) == values:
            return channels, size
        side = math.isqrt(values // channels)
        if channels * side**2 == values:
            squares.append(f"--size {side} for a {kind} picture of {side} x {side}")
    problem = f"which --size {size[0]}x{size[1]} does not give" if size else "and not a picture's shape"
    remedy = squares[0] if squares else "--size HxW with the picture's height and width, if they are pixels"
    raise BadInput(f"{path} takes a flat row of {values:,} numbers, {problem}. Give {remedy}.")


def _flat_color_layout(model: onnx.ModelProto, flat_shape: tuple[int, ...], path: Path) -> str:
    for shape in (flat_shape, first_reshape(model)[1:]):
        axes = [side for side in shape if side != 1]
        if len(axes) > 1 and 3 in (axes[0], axes[-1]):
            return "NCHW" if axes[0] == 3 else "NHWC"
    is_channels_last = model.producer_name.lower().startswith(_CHANNELS_LAST_PRODUCERS)
    order = "pixel by pixel (HWC)" if is_channels_last else "channel by channel (CHW)"
    events.warn(
        f"{path} does not record how a color picture is laid flat. Assuming {order}. "
        "If that is wrong, export it with an input that has the picture's shape."
    )
    return "NHWC" if is_channels_last else "NCHW"
