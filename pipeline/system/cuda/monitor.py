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

# The bits of NVML's mask of throttle reasons.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Monitor:
    """Create it before the engine opens. A reading that this GPU or driver does not offer stays None."""

    def __init__(self, device: Device) -> None:
        self._nvml: Any = None
        self._readings: dict[str, list[float]] = {"sm_clock_mhz": [], "memory_clock_mhz": [], "power_w": []}
        self._peak_bytes = 0
        self._throttle_mask = 0
        try:
            import pynvml

            pynvml.nvmlInit()
            # By PCI bus id, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
            self._gpu = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id(device))
        except Exception as error:  # NVMLError is not available if the import failed
            events.note(f"GPU memory, clocks and power are not recorded: NVML failed ({summarize(error)}).")
            return
        self._nvml = pynvml
        self._used_before = self._try_read(self._used_by_all)

    def read_memory(self) -> None:
        if self._nvml:
            self._peak_bytes = max(self._peak_bytes, self._try_read(self._used_by_this_process) or 0)

    def read_growth(self) -> None:
        """Read the memory in use. Call this once everything is allocated, and before another row starts.

        In a container and on Windows NVML has no figure for each process, so the GPU's growth is used.
        """
        self.read_memory()
        if self._nvml and not self._peak_bytes and self._used_before is not None:
            self._peak_bytes = max((self._try_read(self._used_by_all) or 0) - self._used_before, 0)

    def read_clocks(self) -> None:
        """Read the clocks, power and throttling. Call this straight after a round, before the GPU idles."""
        nvml = self._nvml
        if not nvml:
            return
        for name, read in (
            ("sm_clock_mhz", lambda: nvml.nvmlDeviceGetClockInfo(self._gpu, nvml.NVML_CLOCK_SM)),
            ("memory_clock_mhz", lambda: nvml.nvmlDeviceGetClockInfo(self._gpu, nvml.NVML_CLOCK_MEM)),
            ("power_w", lambda: nvml.nvmlDeviceGetPowerUsage(self._gpu) / 1000),
        ):
            value = self._try_read(read)
            if value is not None:
                self._readings[name].append(value)
        self._read_throttling()
        self.read_memory()

    def summary(self) -> dict[str, Any] | None:
        """Return the peak memory, the median of each reading, and the causes of any throttling."""
        if not self._nvml:
            return None
        medians = {
            name: statistics.median(values) if values else None for name, values in self._readings.items()
        }
        causes = {cause for bit, cause in _THROTTLES.items() if self._throttle_mask & bit}
        return {"memory_mb": self._peak_bytes / 1e6 or None, **medians, "throttled_by": sorted(causes)}

    def _read_throttling(self) -> None:
        # The second name is that of older drivers.
        for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
            if not hasattr(self._nvml, name):
                continue
            mask = self._try_read(partial(getattr(self._nvml, name), self._gpu))
            if mask is not None:
                self._throttle_mask |= mask
                return

    def _used_by_all(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._gpu).used)

    def _used_by_this_process(self) -> int:
        processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)
        return sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())

    def _try_read(self, read: Callable[[], Any]) -> Any:
        with suppress(self._nvml.NVMLError):
            return read()
        return None
