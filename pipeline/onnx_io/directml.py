"""DirectML's adapters. Adapter 0 drives the display, and on a laptop with two it is the slower one."""

import functools
import math

from pipeline.onnx_io.ort_providers import NAMES, PACKAGES
from pipeline.system import environment
from pipeline.system.devices import DML, Device


def fastest_adapter() -> Device:
    """Return the adapter that Windows ranks first for performance."""
    adapters = _adapters()

    def rank(index: int) -> float:
        return float(adapters[index].get("DxgiHighPerformanceIndex", math.inf))

    return Device(DML.kind, min(sorted(adapters), key=rank, default=DML.index))


def adapter_name(device: Device) -> str:
    return _adapters().get(device.index, {}).get("Description") or f"DirectML adapter {device.index}"


@functools.cache
def _adapters() -> dict[int, dict[str, str]]:
    """Return what ONNX Runtime knows of each adapter, by the number that `device_id` takes."""
    if not environment.distribution_version(PACKAGES[DML.kind]):
        return {}
    import onnxruntime

    return {
        int(adapter.ep_options["device_id"]): adapter.device.metadata
        for adapter in onnxruntime.get_ep_devices()
        if adapter.ep_name == NAMES[DML.kind] and "device_id" in adapter.ep_options
    }
