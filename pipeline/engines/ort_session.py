"""ONNX Runtime sessions that run on the provider that was asked for, or not at all."""

import contextlib
import functools
import io
import os
import sys
from pathlib import Path
from typing import Any

from pipeline import environment
from pipeline.convert.contract import BATCH_AXIS
from pipeline.devices import CPU, Device, require_gpu
from pipeline.errors import Unavailable, summarise

PACKAGES = {"cuda": "onnxruntime-gpu", "dml": "onnxruntime-directml"}
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "dml": "DmlExecutionProvider"}
_ONLY_FATAL = 4


def require_package(device: Device) -> None:
    if device.kind == "cuda":
        require_gpu(device, "ONNX Runtime on CUDA")
    if device.kind == "dml" and sys.platform != "win32":
        raise Unavailable("DirectML exists only on Windows. Here, use --device cpu or cuda.")
    package = PACKAGES.get(device.kind)
    if package and not environment.distribution_version(package):
        raise Unavailable(
            f"ONNX Runtime on {device.kind} needs {package}. Run `pip uninstall onnxruntime "
            f"{' '.join(PACKAGES.values())}`, then `pip install {package}`."
        )


@functools.cache
def start_failure(device: Device) -> str | None:
    """Why the device's provider cannot run even a trivial model, if it cannot."""
    import onnxruntime
    from onnxruntime.datasets import get_example

    complaints = io.StringIO()
    if device.kind == "cuda":
        with contextlib.redirect_stdout(complaints):
            onnxruntime.preload_dlls()  # finds the CUDA libraries that came with torch
    try:
        session = _create(get_example("sigmoid.onnx"), device, _options(device), {})
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return summarise(error)
    if _got_provider(session, device):
        return None
    return next(iter(complaints.getvalue().splitlines()), "it took the CPU instead")


def open_session(
    path: Path | bytes,
    device: Device = CPU,
    *,
    threads: int | None = None,
    fixed_batch: int | None = None,
    tf32: bool = False,
    simulate_int8: bool = False,
    brief: bool = False,
) -> Any:
    """`simulate_int8` computes in floats: a CPU's integer kernels would saturate on a file for TensorRT."""
    provider_options = {}
    if device.kind == "cuda":
        provider_options["use_tf32"] = int(tf32)
        if not tf32:  # or a convolution with no other kernel takes TF32 all the same
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    if device != CPU and (cause := start_failure(device)):
        raise _cannot_start(device, cause)
    options = _options(device, threads)
    if fixed_batch:
        options.add_free_dimension_override_by_name(BATCH_AXIS, fixed_batch)
    if brief:  # the last level lays every weight out anew for the CPU's vectors
        options.graph_optimization_level = type(options.graph_optimization_level).ORT_ENABLE_EXTENDED
    if simulate_int8:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = _create(path, device, options, provider_options)
    if not _got_provider(session, device):
        raise _cannot_start(device, "it took the CPU instead")
    return session


def _options(device: Device, threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or environment.default_threads()
    options.log_severity_level = _ONLY_FATAL  # errors arrive as exceptions anyway
    # Idle threads would otherwise spin, and take the cores from the feed and from other rows.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # DirectML forbids it. On a CPU it gains nothing, and takes one more block of memory for each batch size.
    options.enable_mem_pattern = device.kind == "cuda"
    if device.kind == "dml":
        options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    return options


def _create(path: Path | str | bytes, device: Device, options: Any, provider_options: dict[str, int]) -> Any:
    import onnxruntime

    placement = {} if device == CPU else {"device_id": device.index}
    providers = [(_PROVIDERS[device.kind], placement | provider_options)]
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def _got_provider(session: Any, device: Device) -> bool:
    """A provider that fails to start may be dropped with no error, and the CPU then runs in its place."""
    return bool(session.get_providers()[0] == _PROVIDERS[device.kind])


def _cannot_start(device: Device, cause: str) -> Unavailable:
    return Unavailable(
        f"ONNX Runtime could not start its {_PROVIDERS[device.kind]} ({cause}). Check that the driver "
        f"is recent and {PACKAGES[device.kind]} is the only onnxruntime package, or pass --device cpu."
    )
