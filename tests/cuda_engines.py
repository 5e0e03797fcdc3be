"""Each engine's CUDA runner on the CUDA double, with the CPU computing for it."""

import contextlib
from types import SimpleNamespace

import numpy as np
import torch

from pipeline.engines import pytorch
from pipeline.engines.registry import ENGINES
from pipeline.onnx_io import ort_session
from pipeline.onnx_io.ort_session import open_session as on_cpu
from pipeline.precisions.variants import OnnxVariant
from pipeline.system.cuda import memory
from pipeline.system.devices import CPU
from tests import tensorrt_double


def open_runner(monkeypatch, cuda, config, bundle, **options):
    {"trt": tensorrt_double.install, "ort": _ort, "torch": _torch}[config.engine](
        monkeypatch, cuda, **options
    )
    return ENGINES[config.engine].open(config, bundle, file_for(config, bundle))


def file_for(config, bundle):
    return bundle.path / OnnxVariant.of(config.precision, "tensorrt").file


def _ort(monkeypatch, cuda, *, is_capturable=True, fails_in_capture=False):
    cuda.provider_options = []

    def open_session(path, device, *, provider_options, fixed_batch, **_):
        cuda.provider_options.append(provider_options)
        if provider_options["enable_cuda_graph"] and not is_capturable:
            raise RuntimeError("This session cannot use the graph capture feature as requested by the user")
        session = on_cpu(path, fixed_batch=fixed_batch)
        bound = {}

        def bind(name, device_type, device_id, element_type, shape, buffer_ptr):
            bound[name] = cuda.view(buffer_ptr, shape, element_type, {"cuda": "device"}[device_type])
            if name == "images" and not is_capturable:  # as for a first node that is on the CPU
                bound[name] = bound[name].copy()

        def compute():
            bound["logits"][:] = session.run(None, {"images": bound["images"]})[0]

        def run(*_):
            stream = provider_options["user_compute_stream"]
            if provider_options["enable_cuda_graph"] and fails_in_capture:
                cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
                raise RuntimeError("CUDA Concat supports at most 32 inputs during CUDA Graph capture")
            cuda.launch(stream, compute)

        return SimpleNamespace(
            get_providers=lambda: ["CUDAExecutionProvider"],
            io_binding=lambda: SimpleNamespace(bind_input=bind, bind_output=bind),
            run_with_iobinding=run,
        )

    monkeypatch.setattr(ort_session, "open_session", open_session)


def _torch(monkeypatch, cuda):
    """torch computes at once, so entering a stream waits for it. Capturing a CUDA graph always fails."""

    def allocate(_, size):
        buffer = memory.DriverAllocator().allocate(size)
        tensor = torch.from_numpy(cuda.view(buffer.address, (size,), np.uint8, "device"))
        tensor.buffer = buffer
        return memory.Buffer(buffer.address, size, tensor)

    def on_stream(handle):
        cuda.cuStreamSynchronize(handle)
        return contextlib.nullcontext()

    def no_graph(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(memory.TorchAllocator, "allocate", allocate)
    monkeypatch.setattr(pytorch, "torch_device", lambda _: torch.device(str(CPU)))
    for name, stand_in in {
        "ExternalStream": lambda handle, _: handle,
        "stream": on_stream,
        "CUDAGraph": object,
        "graph": no_graph,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
