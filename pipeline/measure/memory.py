"""A process's peak use of host memory."""

import re
import sys
from pathlib import Path


def peak_memory_mb() -> float:
    if sys.platform == "linux":
        # Not getrusage, whose peak on Linux starts from that of the parent process.
        kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        return int(kibibytes) * 1024 / 1e6
    elif sys.platform == "win32":  # noqa: RET505 (mypy needs the branches)
        import psutil

        return float(psutil.Process().memory_info().peak_wset) / 1e6
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
