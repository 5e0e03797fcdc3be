"""ONNX Runtime's execution providers: what each needs installed, and how a session is given it."""

import contextlib
import functools
import io
import sys
from collections.abc import Mapping
from typing import Any

from pipeline.errors import Unavailable
from pipeline.system import environment
from pipeline.system.cuda import driver
from pipeline.system.devices import CPU, WEBGPU, Device

NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "dml": "DmlExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
PACKAGES = {"cuda": "onnxruntime-gpu", "dml": "onnxruntime-directml", "webgpu": "onnxruntime-ep-webgpu"}
CUDA_REQUIREMENT = "onnxruntime-gpu[cuda,cudnn]"
"""The extras bring libraries that the provider loads and torch does not, such as cuRAND."""


def require(device: Device) -> None:
    if device.kind == "cuda":
        driver.require(device, "ONNX Runtime on CUDA")
    if device.kind == "dml" and sys.platform != "win32":
        raise Unavailable("DirectML exists only on Windows. Here, use --device cpu, cuda or webgpu.")
    package = PACKAGES.get(device.kind)
    if package and not environment.distribution_version(package):
        commands = (
            f'`pip install "{CUDA_REQUIREMENT}"`' if device.kind == "cuda" else f"`pip install {package}`"
        )
        if device != WEBGPU:  # WebGPU's provider is a plug-in, which conflicts with no other package
            conflicting = " ".join(environment.DISTRIBUTIONS["onnxruntime"])
            commands = f"`pip uninstall {conflicting}`, then {commands}"
        raise Unavailable(f"ONNX Runtime on {device.kind} needs {package}. Run {commands}.")


def remedy(device: Device) -> str:
    """Return what to try when the device's provider does not start."""
    if device == WEBGPU:
        return "Update the graphics driver, and on Linux install the Vulkan loader (libvulkan1)"
    advice = f"Check that the driver is recent and {PACKAGES[device.kind]} is the only onnxruntime package"
    if device.kind == "cuda":
        return f'If a library is missing, run `pip install "{CUDA_REQUIREMENT}"`. {advice}'
    return advice


def configure(
    options: Any, device: Device, provider_options: Mapping[str, object]
) -> list[tuple[str, Any]] | None:
    """Set the session options that the device needs, and return the session's `providers` argument."""
    import onnxruntime

    # DirectML forbids it. On a CPU it gains nothing, and takes one more block of memory for each batch size.
    options.enable_mem_pattern = device.kind == "cuda"
    if device == CPU:
        return [(NAMES["cpu"], {})]
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if device == WEBGPU:
        options.add_provider_for_devices([_webgpu_adapter()], {})
        return None
    if device.kind == "dml":
        options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    settings = {"device_id": device.index, **provider_options}
    return [(NAMES[device.kind], {key: str(value) for key, value in settings.items()})]


@functools.cache
def preload_cuda() -> str | None:
    """Load the CUDA libraries that came with torch or from NVIDIA's wheels. Returns the first warning."""
    import onnxruntime

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    return next((line for line in printed.getvalue().splitlines() if not line.startswith("Skip")), None)


def webgpu_adapter_name() -> str:
    hardware = _webgpu_adapter().device
    if hardware.type.name == "CPU":
        return f"a software adapter on {environment.cpu_name()}"
    # The provider picks the adapter itself, so a name is known only where there is no choice.
    name = None
    if len(_webgpu_adapters()) == 1:
        name = hardware.metadata.get("Description") or hardware.vendor
    return name or "WebGPU's default adapter"


def _webgpu_adapter() -> Any:
    adapters = _webgpu_adapters()
    if not adapters:
        raise Unavailable("it found no GPU")
    return adapters[0]


@functools.cache
def _webgpu_adapters() -> list[Any]:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [adapter for adapter in onnxruntime.get_ep_devices() if adapter.ep_name == plugin.get_ep_name()]
