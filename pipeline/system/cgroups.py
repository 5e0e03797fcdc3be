"""The share of the CPUs that a container or a systemd unit allows, which affinity does not show."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
_V1_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_V2_FILES = ("cpu.max",)


def cpu_quota() -> float | None:
    """Return the tightest limit, in CPUs, on this process's group and its ancestors, if any."""
    return min(_quotas(), default=None)


def _quotas() -> Iterator[float]:
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        file_names = _V1_FILES if controllers else _V2_FILES
        group_path = PurePosixPath(group.lstrip("/"))
        # In a container the mount is the group itself, whatever its name is on the host.
        for ancestor in (group_path, *group_path.parents):
            folder = _MOUNT / controllers / ancestor
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                text = " ".join((folder / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
