"""ONNX Runtime on the CPU, CUDA, DirectML and WebGPU, with its input and output bound on the device."""

import copy
import functools
import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.engines.base import STANDALONE, TRITON, Engine, Packing, RunConfig, Runner, allows_tf32, padded
from pipeline.engines.on_cuda import CudaRunner
from pipeline.errors import is_out_of_memory
from pipeline.feeds.base import Images
from pipeline.images.preprocessing import Floats
from pipeline.onnx_io import ort_providers, ort_session
from pipeline.onnx_io.contract import INPUT, OUTPUT
from pipeline.profiling.records import Detail, Profile
from pipeline.system import environment
from pipeline.system.devices import CPU, CUDA, DML, TF32_OVERRIDE, WEBGPU, Device, nvidia_gpus

_PACKAGES_FOR_PACKS = {
    "cpu": "onnxruntime",
    "cuda": "onnxruntime-gpu[cuda,cudnn]",
    "dml": "onnxruntime-directml",
}
_HOST = ("cpu", 0)
_FIRST_WITHOUT_WAITING = (1, 27)


class OrtEngine(Engine):
    reads = "onnx"
    library = "onnxruntime"
    # CUDA and WebGPU have no int8 convolution: they would turn the weights back into floats.
    precisions: ClassVar = {
        "cpu": ("fp32", "fp16", "int8"),
        "cuda": ("fp32", "tf32", "fp16"),
        "dml": ("fp32", "fp16", "int8"),
        "webgpu": ("fp32", "fp16"),
    }
    only_on_request = (("cpu", "fp16"), ("cuda", "tf32"), ("dml", "int8"))
    stream_devices = ("cpu",)
    tuning_order = 2
    is_optional = False
    packs: ClassVar = {
        STANDALONE: Packing(("cpu", "cuda", "dml"), is_default=True),
        TRITON: Packing(("cuda", "cpu")),
    }

    @staticmethod
    def best_device() -> Device:
        if nvidia_gpus() and environment.distribution_version(ort_providers.PACKAGES["cuda"]):
            return CUDA
        # Every Windows install has the package, with or without a GPU.
        has_dml = environment.distribution_version(ort_providers.PACKAGES["dml"])
        return DML if has_dml and not ort_session.start_failure(DML) else CPU

    @staticmethod
    def require(device: Device) -> None:
        ort_providers.require(device)

    @staticmethod
    def open(config: RunConfig, bundle: Bundle, artifact: Path) -> Runner:
        return (_OnCuda if config.device.kind == "cuda" else _Bound)(config, bundle, artifact)

    @staticmethod
    def pack_requirements(config: RunConfig) -> list[str]:
        return [f"{_PACKAGES_FOR_PACKS[config.device.kind]}>=1.23"]

    @staticmethod
    def pack_settings(config: RunConfig) -> dict[str, Any]:
        options = {}
        if config.device.kind == "cuda":
            options["use_tf32"] = "1" if allows_tf32(config.precision) else "0"
        return {"provider": ort_providers.NAMES[config.device.kind], "engine_options": options}


def _open(config: RunConfig, artifact: Path, **provider_options: object) -> Any:
    on_cpu = config.device == CPU
    return ort_session.open_session(
        artifact,
        config.device,
        threads=config.threads_per_stream,
        # A GPU plans its kernels anew for each shape, and a known one needs no arithmetic on the CPU.
        fixed_batch=None if on_cpu else config.batch_size,
        provider_options=provider_options,
        brief=config.brief and on_cpu and config.precision == "fp32",
        profiled=config.profiled,
    )


def _profile(runner: Runner, session: Any, artifact: Path, detail: Detail) -> Profile:
    from pipeline.profiling import of_onnx

    for _ in range(detail.runs):
        runner.run()
    trace = Path(session.end_profiling())
    try:
        return of_onnx.read(trace, artifact, detail)
    finally:
        trace.unlink()


def _describe(runner: Runner, session: Any, config: RunConfig) -> None:
    runner.options |= {
        "provider": session.get_providers()[0],
        "threads": config.threads_per_stream * config.streams,
    }
    if config.device != CPU:
        fallen = runner.options["cpu_nodes"] = ort_session.nodes_on_cpu(session, config.device)
        if fallen:
            listed = ", ".join(f"{count} {kind}" for kind, count in fallen.items())
            runner.remark(f"In {config}, some nodes fell to the CPU: {listed}.")


class _Bound(Runner):
    """With buffers that ONNX Runtime makes itself."""

    def __init__(self, config: RunConfig, bundle: Bundle, artifact: Path) -> None:
        from onnxruntime import OrtValue

        self._config, self._artifact, self._values, self.options = config, artifact, OrtValue, {}
        self._classes, device = bundle.manifest.architecture.classes, config.device
        self._open = functools.partial(_open, config, artifact)
        self._bind(self._open())
        _describe(self, self._session, config)
        self._place = (device.kind, device.index) if self._can_allocate_on(device) else _HOST
        if device != CPU and self._place == _HOST:
            self.remark(f"On {device}, latency includes the copies to and from the adapter.")
        if device == WEBGPU:
            self.options["adapter"] = ort_providers.webgpu_adapter_name()
            self.remark("On webgpu, latency includes reading the logits back, the only way to wait for them.")
        if device == CPU and config.precision == "fp16":
            self.remark("ONNX Runtime computes in fp32 wherever the CPU has no fp16 kernel.")

    def clone(self) -> Runner:
        clone = copy.copy(self)
        # A session with no threads of its own serves any number of callers from one copy of the weights.
        clone._bind(self._session if self._config.threads_per_stream == 1 else self._open())
        return clone

    def put(self, images: Images) -> None:
        self._count = images.shape[0]
        size = self._count if self._config.device == CPU else self._config.batch_size
        # A binding reads raw memory, so any other layout would give wrong answers in silence.
        dense = np.ascontiguousarray(padded(images, size), self._config.input_type)
        self._input = self._values.ortvalue_from_numpy(dense, *self._place)
        self._binding.bind_ortvalue_input(INPUT, self._input)
        if size not in self._outputs:
            shape = [size, self._classes]
            self._outputs[size] = self._values.ortvalue_from_shape_and_type(shape, np.float32, *self._place)
        self._binding.bind_ortvalue_output(OUTPUT, self._outputs[size])

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        if self._config.device == WEBGPU:  # there that call returns while the GPU is still at work
            self._binding.copy_outputs_to_cpu()

    def logits(self) -> Floats:
        return np.array(self._binding.copy_outputs_to_cpu()[0][: self._count])

    def profile(self, detail: Detail) -> Profile:
        return _profile(self, self._session, self._artifact, detail)

    def _bind(self, session: Any) -> None:
        self._session, self._binding = session, session.io_binding()
        self._outputs: dict[int, Any] = {}

    def _can_allocate_on(self, device: Device) -> bool:
        """From Python, DirectML's buffers are always on adapter 0, and older versions make none on WebGPU."""
        try:
            self._values.ortvalue_from_shape_and_type([1], np.float32, device.kind, 0)
        except Exception:  # a bare one is what it raises
            return False
        return device.index == 0


class _OnCuda(CudaRunner):
    def __init__(self, config: RunConfig, bundle: Bundle, artifact: Path) -> None:
        import onnxruntime

        super().__init__(config, bundle)
        self._artifact = artifact
        if not allows_tf32(config.precision):  # or a convolution with no other kernel takes it all the same
            os.environ.setdefault(TF32_OVERRIDE, "0")
        options = {"user_compute_stream": self.stream.handle, "use_tf32": int(allows_tf32(config.precision))}
        try:
            self._session = _open(config, artifact, enable_cuda_graph=int(config.cuda_graphs), **options)
            if config.cuda_graphs:
                self.note_graphs()
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            if not config.cuda_graphs or is_out_of_memory(error):
                raise
            # If the graph was not the cause, this fails in the same way.
            self._session = _open(config, artifact, enable_cuda_graph=0, **options)
            self.note_graphs(refusal="the model has control flow or nodes on the CPU")
        _describe(self, self._session, config)
        self._binding, place = self._session.io_binding(), ("cuda", config.device.index)
        input_type = np.dtype(self.input_type).type
        self._bind_input = functools.partial(
            self._binding.bind_input, INPUT, *place, input_type, self.input_shape, self.input.address
        )
        self._bind_input()
        # Binding copies the input there and then if a node on the CPU reads it.
        self._may_be_copied = not self.options["cuda_graphs"] and self.options["cpu_nodes"] != {}
        if self.options["cuda_graphs"] and environment.is_older("onnxruntime", _FIRST_WITHOUT_WAITING):
            self.remark("This ONNX Runtime waits for each graph, so its latency includes the host's wake-up.")
        self._binding.bind_output(OUTPUT, *place, np.float32, self.output_shape, self.output.address)
        # This call captures the graph. It comes before any feed, whose allocations would spoil that.
        self._session.run_with_iobinding(self._binding)
        self.stream.synchronize()
        self._no_waiting = onnxruntime.RunOptions()
        self._no_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def profile(self, detail: Detail) -> Profile:
        return _profile(self, self._session, self._artifact, detail)

    def enqueue(self) -> None:
        if self._may_be_copied:
            self.stream.synchronize()
            self._bind_input()
        self._session.run_with_iobinding(self._binding, self._no_waiting)
