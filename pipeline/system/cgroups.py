"""The share of the CPUs that a container or a systemd unit allows, which affinity does not show."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """In CPUs: the tightest limit on this process's group and those above it, or None."""
    return min(_quotas(), default=None)


def _quotas() -> Iterator[float]:
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1 or 2
        inner = PurePosixPath(group.lstrip("/"))
        # In a container the mount is the group itself, whatever its name is on the host.
        for folder in (_MOUNT / controllers / each for each in (inner, *inner.parents)):
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period
