"""Precisions by name. A new precision is a record here and a converter."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pipeline.precisions import converters, hardware
from pipeline.precisions.conversion import Conversion, Converted
from pipeline.system import plugins
from pipeline.system.devices import Device

ANY_TARGET = "any"


@dataclass(frozen=True)
class Precision:
    name: str
    bits: int
    """The width of one number. The tuner tries the narrowest precisions first."""
    convert: Callable[[Conversion], Converted] | None = None
    """Makes its ONNX file from the fp32 one. With None, engines run the fp32 file in this precision."""
    targets: tuple[str, ...] = (ANY_TARGET,)
    """The values of `Engine.target` that need files of their own."""
    needs_calibration: bool = False
    """Whether its file depends on real images. Those are then never used as test images."""
    parity_limit: float = 1e-3
    """The largest relative error of its file's logits. Unrelated logits have an error of 1.4."""
    parity_advice: str = "Use a wider --precision."
    """What to tell the user when a file fails the parity check."""
    torch_dtype: str | None = None
    """The name of the torch dtype, if it is a floating-point type narrower than float32."""
    require_hardware: Callable[[Device], None] | None = None
    """Raises Unavailable on a device that lacks its instructions."""
    runs_on: tuple[tuple[str, str], ...] = ()
    """Pairs of engine and device kind that run it, besides the engines that list it themselves."""
    parity_cause: str | None = None
    """The likely cause when a file fails the parity check, as a sentence."""
    by_default: bool = True
    """Whether its file is made when no precision is named."""
    is_cast_by_engines: bool = False
    """Whether an engine that is none of its `targets` is given the fp32 file, and converts that itself."""

    @property
    def has_file(self) -> bool:
        return self.convert is not None or self.name == FP32.name


FP32 = Precision(
    "fp32",
    bits=32,
    parity_advice="The exporter translated an operator wrongly. Try a newer torch and onnxscript.",
)
TF32 = Precision("tf32", bits=19, require_hardware=hardware.require_tf32)
FP16 = Precision(
    "fp16",
    bits=16,
    convert=converters.to_fp16,
    parity_limit=5e-2,
    parity_advice="`pipe explain --precision fp16` finds the layers. On TensorRT, bf16 cannot overflow.",
    parity_cause="Its values may overflow fp16, whose largest is 65,504.",
    torch_dtype="float16",
)
BF16 = Precision(
    "bf16",
    bits=16,
    convert=converters.to_bf16,
    targets=("tensorrt",),
    parity_limit=0.2,  # it has three bits fewer than fp16
    parity_advice="`pipe explain --engine trt --precision bf16` finds the layers.",
    torch_dtype="bfloat16",
    require_hardware=hardware.require_bf16,
    by_default=False,
    is_cast_by_engines=True,
)
INT8 = Precision(
    "int8",
    bits=8,
    convert=converters.to_int8,
    targets=("cpu", "tensorrt"),  # TensorRT cannot parse the graph that a CPU runtime fuses best
    needs_calibration=True,
    parity_limit=0.7,  # this only catches a broken file: the accuracy budget checks a sound one
    parity_advice="Give --calibration images that are more like the real ones, or use --precision fp16.",
)
FP8 = replace(
    INT8,
    name="fp8",
    convert=converters.to_fp8,
    targets=("tensorrt",),
    require_hardware=hardware.require_fp8,
    by_default=False,
)

PRECISIONS = {precision.name: precision for precision in (FP32, TF32, FP16, BF16, INT8, FP8)}


def register_precision(precision: Precision) -> None:
    """Add a precision, in this process and in the child processes that run the engines."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", precision.name):
        raise ValueError(f"The precision name '{precision.name}' must be lower-case letters, digits and _.")
    if PRECISIONS.get(precision.name, precision) != precision:
        raise ValueError(f"There is already a precision named '{precision.name}'.")
    plugins.share_with_children(
        partial(register_precision, precision), precision.convert, precision.require_hardware
    )
    PRECISIONS[precision.name] = precision


def precisions_with_files() -> list[str]:
    return [name for name, precision in PRECISIONS.items() if precision.has_file]


def default_precisions() -> list[str]:
    """Return the precisions whose files are made when none is named."""
    return [name for name in precisions_with_files() if PRECISIONS[name].by_default]
