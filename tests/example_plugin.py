"""An engine and two precisions, written as a user would write them outside the package."""

from typing import ClassVar

import numpy as np

from pipeline.engines.base import Engine, Runner
from pipeline.engines.registry import register_engine
from pipeline.precisions.conversion import Converted
from pipeline.precisions.registry import Precision, register_precision
from pipeline.system.devices import CPU


class PlainRunner(Runner):
    def __init__(self, path):
        import onnxruntime

        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.options = {"note": "It is the example engine."}

    def put(self, images):
        self._images = np.ascontiguousarray(images)

    def run(self):
        (self._logits,) = self._session.run(None, {"images": self._images})

    def logits(self):
        return self._logits


class PlainEngine(Engine):
    reads = "onnx"
    precisions: ClassVar = {"cpu": ("fp32",)}

    @staticmethod
    def best_device():
        return CPU

    @staticmethod
    def require(device):
        pass

    @staticmethod
    def open(config, bundle, artifact):
        return PlainRunner(artifact)


def round_weights(conversion):
    """Keep the upper 24 bits of each weight."""
    import onnx
    from onnx import numpy_helper

    model = onnx.load(conversion.fp32)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            bits = numpy_helper.to_array(tensor).view(np.uint32) & np.uint32(0xFFFFFF00)
            tensor.CopyFrom(numpy_helper.from_array(bits.view(np.float32), tensor.name))
    return Converted(model)


def round_weights_after_calibration(conversion):
    images = sum(len(batch) for batch in conversion.data.calibration_batches(32, "Calibrating"))
    return Converted(round_weights(conversion).model, {"calibration_images": images})


RUNS_ON = (("plain", "cpu"), ("ort", "cpu"))
register_engine("plain", PlainEngine)
register_precision(Precision("fp24", bits=24, convert=round_weights, runs_on=RUNS_ON))
register_precision(
    Precision(
        "cal24", bits=24, convert=round_weights_after_calibration, needs_calibration=True, runs_on=RUNS_ON
    )
)
