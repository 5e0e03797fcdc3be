"""OpenVINO on the CPU. It reads the same ONNX files as ONNX Runtime."""

import copy
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.engines.base import STANDALONE, Engine, Packing, RunConfig, Runner, padded
from pipeline.errors import PipeError, Unavailable
from pipeline.feeds.base import Images
from pipeline.images.preprocessing import Floats
from pipeline.profiling.records import Detail, Operator, Profile
from pipeline.system import environment
from pipeline.system.devices import CPU, Device

_FLOATS = "INFERENCE_PRECISION_HINT"


def arithmetic(precision: str) -> dict[str, Any]:
    """Left to itself, it takes bf16 or fp16 wherever the CPU has them."""
    return {_FLOATS: "bf16" if precision == "bf16" else "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


class OpenVinoEngine(Engine):
    reads = "onnx"
    library = "openvino"
    precisions: ClassVar = {"cpu": ("fp32", "bf16", "int8")}
    stream_devices = ("cpu",)
    tuning_order = 1
    packs: ClassVar = {STANDALONE: Packing(("cpu",))}

    @staticmethod
    def best_device() -> Device:
        return CPU

    @staticmethod
    def require(device: Device) -> None:
        if not environment.version("openvino"):
            raise Unavailable("OpenVINO is not installed. Run `pip install openvino`.")
        if device != CPU:
            raise Unavailable(f"OpenVINO does not run on {device}. Use --device cpu.")

    @staticmethod
    def open(config: RunConfig, bundle: Bundle, artifact: Path) -> Runner:
        return _Request(config, bundle, artifact)

    @staticmethod
    def pack_requirements(config: RunConfig) -> list[str]:
        # Earlier versions cannot have their telemetry switched off from the environment.
        return ["openvino>=2025.4", "openvino-telemetry>=2026.5"]

    @staticmethod
    def pack_settings(config: RunConfig) -> dict[str, Any]:
        return {"engine_options": arithmetic(config.precision)}


class _Request(Runner):
    def __init__(self, config: RunConfig, bundle: Bundle, artifact: Path) -> None:
        import openvino

        self._config, self._tensor, self._artifact = config, openvino.Tensor, artifact
        properties = arithmetic(config.precision) | {
            "NUM_STREAMS": config.streams,
            "INFERENCE_NUM_THREADS": config.threads_per_stream * config.streams,
            "ENABLE_CPU_PINNING": False,  # a pinned thread cannot step aside from the feed's
            "PERF_COUNT": config.profiled,
        }
        core = openvino.Core()
        try:
            model = core.read_model(artifact)
            # Its kernels are fastest when made for one shape.
            model.reshape(bundle.preprocess.batch_shape(config.batch_size, config.input_type))
            self._model = core.compile_model(model, "CPU", properties)
        except RuntimeError as error:  # its first lines only name its source files
            cause = next((line for line in str(error).splitlines()[::-1] if line.strip()), "").strip(" .")
            raise PipeError(f"OpenVINO cannot run {artifact.name}: {cause}. Use --engine ort.") from error
        if (got := self._model.get_property(_FLOATS).get_type_name()) != properties[_FLOATS]:
            raise Unavailable(f"OpenVINO would compute in {got} on this CPU. Use another --precision.")
        self._request = self._model.create_infer_request()
        self.options = {"threads": self._model.get_property("INFERENCE_NUM_THREADS")}

    def profile(self, detail: Detail) -> Profile:
        from pipeline.profiling.of_onnx import Names

        for _ in range(detail.runs):  # it keeps each node's mean over all runs
            self.run()
        names, nodes = Names(self._artifact), self._request.get_profiling_info()
        ran = [node for node in nodes if node.real_time]
        return Profile.of_means(
            [
                Operator(
                    names.of(node.node_name, node.node_type),
                    node.node_type,
                    1000 * node.real_time.total_seconds(),
                )
                for node in ran
            ]
        )

    def clone(self) -> Runner:
        clone = copy.copy(self)
        clone._request = self._model.create_infer_request()
        return clone

    def put(self, images: Images) -> None:
        self._count = images.shape[0]
        whole = padded(images, self._config.batch_size)
        self._images = np.require(whole, self._config.input_type, ["C", "W"])  # the tensor only borrows it
        self._request.set_input_tensor(self._tensor(self._images, shared_memory=True))

    def run(self) -> None:
        self._request.infer(share_outputs=True)

    def logits(self) -> Floats:
        return np.array(self._request.get_output_tensor().data[: self._count])
