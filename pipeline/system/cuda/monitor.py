"""A GPU's memory, clocks and power, as NVML reads them."""

import os
import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pipeline import events
from pipeline.errors import summarize
from pipeline.system.devices import Device, bus_id

# NVML's bits for why the clocks are held down.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Monitor:
    """Make it before the engine. Whatever this GPU or driver does not report stays None."""

    def __init__(self, device: Device) -> None:
        self._nvml: Any = None
        self._readings: dict[str, list[float]] = {"sm_clock_mhz": [], "memory_clock_mhz": [], "power_w": []}
        self._peak_bytes, self._throttles = 0, 0
        try:
            import pynvml

            pynvml.nvmlInit()
            # By its place on the bus, as NVML's numbers ignore CUDA_VISIBLE_DEVICES.
            self._gpu = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id(device))
        except Exception as error:  # NVML's own class is not at hand if the import fails
            events.note(f"NVML gives no GPU memory, clocks or power here ({summarize(error)}).")
            return
        self._nvml = pynvml
        self._used_before = self._ask(self._used_by_all)

    def read_memory(self) -> None:
        if self._nvml:
            self._peak_bytes = max(self._peak_bytes, self._ask(self._used_by_this_process) or 0)

    def read_growth(self) -> None:
        """Once all is allocated, and before another row starts.

        In a container and on Windows, NVML does not tell this process's memory from the others'.
        """
        self.read_memory()
        if self._nvml and not self._peak_bytes and self._used_before is not None:
            self._peak_bytes = max((self._ask(self._used_by_all) or 0) - self._used_before, 0)

    def read_pace(self) -> None:
        """Straight after a round, before the clocks fall back."""
        if not (nvml := self._nvml):
            return
        for name, read in (
            ("sm_clock_mhz", lambda: nvml.nvmlDeviceGetClockInfo(self._gpu, nvml.NVML_CLOCK_SM)),
            ("memory_clock_mhz", lambda: nvml.nvmlDeviceGetClockInfo(self._gpu, nvml.NVML_CLOCK_MEM)),
            ("power_w", lambda: nvml.nvmlDeviceGetPowerUsage(self._gpu) / 1000),
        ):
            if (value := self._ask(read)) is not None:
                self._readings[name].append(value)
        for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
            if (
                hasattr(nvml, name)
                and (reasons := self._ask(partial(getattr(nvml, name), self._gpu))) is not None
            ):
                self._throttles |= reasons
                break  # the second is its name in older drivers
        self.read_memory()

    def findings(self) -> dict[str, Any] | None:
        if not self._nvml:
            return None
        return {
            "memory_mb": self._peak_bytes / 1e6 or None,
            **{
                name: statistics.median(values) if values else None for name, values in self._readings.items()
            },
            "throttled_by": sorted({cause for bit, cause in _THROTTLES.items() if self._throttles & bit}),
        }

    def _used_by_all(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._gpu).used)

    def _used_by_this_process(self) -> int:
        processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)
        return sum(each.usedGpuMemory or 0 for each in processes if each.pid == os.getpid())

    def _ask(self, read: Callable[[], Any]) -> Any:
        with suppress(self._nvml.NVMLError):
            return read()
        return None
