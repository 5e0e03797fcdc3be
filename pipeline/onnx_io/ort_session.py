"""ONNX Runtime sessions that run on the provider that was asked for, or not at all."""

import functools
import tempfile
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import OutOfMemory, Unavailable, is_out_of_memory, summarize
from pipeline.images.preprocessing import Floats
from pipeline.onnx_io import ort_providers
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT
from pipeline.onnx_io.ort_providers import NAMES
from pipeline.system import environment
from pipeline.system.devices import CPU, Device

_LOG_ONLY_FATAL = 4
_FELL_BACK = "it fell back to the CPU"


@functools.cache
def start_failure(device: Device) -> str | None:
    """Return why the device's provider cannot open even a trivial model, or None if it can."""
    from onnxruntime.datasets import get_example

    warning = ort_providers.preload_cuda() if device.kind == "cuda" else None
    try:
        session = _create_session(get_example("sigmoid.onnx"), device, _session_options(), {})
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        if is_out_of_memory(error):
            raise OutOfMemory from error
        return summarize(error)
    if _uses_provider(session, device):
        return None
    return warning or _FELL_BACK


def open_session(
    path: Path | bytes,
    device: Device = CPU,
    *,
    threads: int | None = None,
    fixed_batch: int | None = None,
    provider_options: Mapping[str, object] | None = None,
    simulate: bool = False,
    fast_start: bool = False,
    profiled: bool = False,
) -> Any:
    """Open a session on the device. Raises Unavailable if its provider does not start.

    `simulate` is for a file made for TensorRT. It runs the Q/DQ nodes in float, as a CPU's integer kernels
    would saturate, and rounds to fp16 or bf16 as a GPU does. `fast_start` skips the slowest graph
    optimizations.
    """
    options = _session_options(threads)
    cause = None if device == CPU else start_failure(device)
    if cause:
        raise _cannot_start(device, cause)
    skipped_optimizers = []
    if fixed_batch:
        options.add_free_dimension_override_by_name(BATCH_AXIS, fixed_batch)
    if fixed_batch and device == CPU:
        # With fixed shapes, this turns a transformer's layers into Gemms, which then run int8 in float.
        skipped_optimizers.append("MatMulAddFusion")
    if fast_start:  # the highest level reorders every weight for the CPU's vector units
        options.graph_optimization_level = type(options.graph_optimization_level).ORT_ENABLE_EXTENDED
    if profiled:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(tempfile.gettempdir(), f"pipe-{uuid.uuid4().hex}"))
    if simulate:
        path = _simulated(path)
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # This optimizer treats any range under 1e-7 as needing no clipping, and so drops a ReLU6.
        skipped_optimizers.append("ClipQuantRewrite")
        skipped_optimizers.append("ReluQuantRewrite")  # it takes fp8 for unsigned, and drops the ReLU
    session = _create_session(path, device, options, provider_options or {}, skipped_optimizers)
    if not _uses_provider(session, device):
        raise _cannot_start(device, _FELL_BACK)
    return session


def run_batches(session: Any, batches: Iterable[object]) -> Floats:
    """Return the logits of all the batches, from a session of one of pipe's ONNX files."""
    return np.concatenate([session.run(None, {INPUT: images})[0] for images in batches])


def save_folded(model: bytes, path: Path) -> None:
    """Save the model after the basic optimizations, such as constant folding, which keep it portable ONNX."""
    options = _session_options()
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    _create_session(model, CPU, options, {})


def nodes_on_cpu(session: Any, device: Device) -> dict[str, int] | None:
    """Count the nodes that fell back to the CPU, by operator. None if ONNX Runtime is too old to say."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    parts = session.get_provider_graph_assignment_info()
    if parts and not any(part.ep_name == NAMES[device.kind] for part in parts):
        raise Unavailable(f"{NAMES[device.kind]} supports none of this model's nodes. Use another --device.")
    operators = (node.op_type for part in parts if part.ep_name == NAMES["cpu"] for node in part.get_nodes())
    return dict(Counter(operators).most_common())


def _simulated(source: Path | bytes) -> bytes:
    import onnx

    from pipeline.onnx_io.simulation import with_rounding_simulated

    model = onnx.load(source) if isinstance(source, Path) else onnx.load_from_string(source)
    return bytes(with_rounding_simulated(model).SerializeToString())


def _session_options(threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or environment.default_threads()
    options.log_severity_level = _LOG_ONLY_FATAL  # errors arrive as exceptions anyway
    # Idle threads would otherwise spin, and take the cores from the feed and from other rows.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _create_session(
    path: Path | str | bytes,
    device: Device,
    options: Any,
    provider_options: Mapping[str, object],
    skipped_optimizers: Collection[str] = (),
) -> Any:
    import onnxruntime

    providers = ort_providers.configure(options, device, provider_options)
    return onnxruntime.InferenceSession(
        path, options, providers, enable_fallback=False, disabled_optimizers=set(skipped_optimizers)
    )


def _uses_provider(session: Any, device: Device) -> bool:
    # ONNX Runtime may silently drop a provider that fails to start, and run on the CPU instead.
    return bool(session.get_providers()[0] == NAMES[device.kind])


def _cannot_start(device: Device, cause: str) -> Unavailable:
    return Unavailable(
        f"ONNX Runtime could not start its {NAMES[device.kind]} ({cause}). {ort_providers.remedy(device)}, "
        "or pass --device cpu."
    )
