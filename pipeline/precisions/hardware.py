"""Checks for the precisions that need particular instructions. Each raises Unavailable."""

import os
import sys

from pipeline.errors import Unavailable
from pipeline.system import environment
from pipeline.system.devices import TF32_OVERRIDE, Device, require_gpu

# Compute capabilities.
_AMPERE = 8.0
_ADA = 8.9
_OLDEST_GPUS = {"tf32": _AMPERE, "bf16": _AMPERE, "fp8": _ADA}


def require_bf16(device: Device) -> None:
    if device.kind == "cuda":
        _require_instructions(device, "bf16")
    elif device.kind == "cpu" and not environment.has_bf16():
        if sys.platform == "linux":
            cause = "This CPU has no bf16 instructions"
        else:
            cause = "pipe can detect a CPU's bf16 instructions only on Linux"
        raise Unavailable(f"{cause}. Use --precision fp32 or int8.")


def require_fp8(device: Device) -> None:
    if device.kind == "cuda":
        _require_instructions(device, "fp8")


def require_tf32(device: Device) -> None:
    if device.kind != "cuda":
        return
    _require_instructions(device, "tf32")
    if os.environ.get(TF32_OVERRIDE) == "0":
        raise Unavailable(f"{TF32_OVERRIDE}=0 turns TF32 off. Unset it, or use --precision fp32.")


def _require_instructions(device: Device, precision: str) -> None:
    gpu = require_gpu(device, precision)
    if float(gpu.compute_capability) < _OLDEST_GPUS[precision]:
        raise Unavailable(f"{gpu.name} has no {precision} instructions. Use --precision fp16.")
