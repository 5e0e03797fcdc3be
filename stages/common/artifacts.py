"""The file that an engine runs: the weights, an ONNX file or a plan."""

import math

import numpy as np
import psutil

from pipeline import events
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require
from pipeline.errors import OutOfMemory, Unavailable
from pipeline.images.preprocessing import Preprocess
from pipeline.onnx_io.contract import OnnxVariant
from pipeline.system.devices import nvidia_gpus
from stages.build import plan
from stages.common.exporter import Artifact, Exporter, budget_error

_BATCHES_HELD = 4


def _require_room(config: RunConfig, preprocess: Preprocess) -> None:
    """Refuse at once what would bring the machine to swap. A feed holds a few batches."""
    size = (
        math.prod(preprocess.batch_shape(config.batch_size, config.input_type))
        * np.dtype(config.input_type).itemsize
    )
    if _BATCHES_HELD * size > psutil.virtual_memory().total:
        raise OutOfMemory(
            f"A batch of {config.batch_size:,} images takes {size / 1e9:.1f} GB, too much for this machine. "
            "Try a smaller --batch-size."
        )


def artifact_for(exporter: Exporter, config: RunConfig) -> Artifact:
    """It is made if need be. Raises Unavailable if it cannot run here."""
    reads = ENGINES[config.engine].reads
    _require_room(config, exporter.bundle.preprocess)
    if reads == "plan":
        if nvidia_gpus():  # before a build that can take minutes
            require(config)
        artifact = plan(exporter, config.precision, config.batch_size, config.device, config.input_type)
        if not nvidia_gpus():
            raise Unavailable(
                "The TensorRT engine is built, but needs an NVIDIA GPU to run. Copy the bundle to a machine "
                "that has one, or use --engine ort."
            )
    require(config)
    if reads == "weights":
        return exporter.weights
    if reads == "onnx":
        artifact = exporter.onnx(
            OnnxVariant.of(config.precision, ENGINES[config.engine].target, config.input_type)
        )
    if error := budget_error([artifact]):
        events.warn(str(error))
    return artifact
