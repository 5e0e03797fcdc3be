"""The file that an engine runs: the weights, an ONNX file or a plan."""

import math

import numpy as np
import psutil

from pipeline import events
from pipeline.engines.base import Setting
from pipeline.engines.registry import ENGINES, require
from pipeline.errors import OutOfMemory, Unavailable
from pipeline.images.preprocessing import Preprocess
from pipeline.onnx_io.contract import Form
from pipeline.system.devices import nvidia_gpus
from stages.build import plan
from stages.common.exporter import Artifact, Exporter, budget_error

_BATCHES_HELD = 4


def _require_room(setting: Setting, preprocess: Preprocess) -> None:
    """Refuse at once what would bring the machine to swap. A feed holds a few batches."""
    size = (
        math.prod(preprocess.batch_shape(setting.batch_size, setting.input_type))
        * np.dtype(setting.input_type).itemsize
    )
    if _BATCHES_HELD * size > psutil.virtual_memory().total:
        raise OutOfMemory(
            f"A batch of {setting.batch_size:,} images takes {size / 1e9:.1f} GB, too much for this machine. "
            "Try a smaller --batch-size."
        )


def artifact_for(exporter: Exporter, setting: Setting) -> Artifact:
    """It is made if need be. Raises Unavailable if it cannot run here."""
    reads = ENGINES[setting.engine].reads
    _require_room(setting, exporter.bundle.preprocess)
    if reads == "plan":
        if nvidia_gpus():  # before a build that can take minutes
            require(setting)
        artifact = plan(exporter, setting.precision, setting.batch_size, setting.device, setting.input_type)
        if not nvidia_gpus():
            raise Unavailable(
                "The TensorRT engine is built, but needs an NVIDIA GPU to run. Copy the bundle to a machine "
                "that has one, or use --engine ort."
            )
    require(setting)
    if reads == "weights":
        return exporter.weights
    if reads == "onnx":
        artifact = exporter.onnx(
            Form.of(setting.precision, ENGINES[setting.engine].target, setting.input_type)
        )
    if error := budget_error([artifact]):
        events.warn(str(error))
    return artifact
