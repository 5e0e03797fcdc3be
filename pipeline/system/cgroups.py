"""The CPUs and the memory that a container or a systemd unit allows, which the system's totals hide."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
_V1_CPU_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_V2_CPU_FILES = ("cpu.max",)
# The limit, the use, and the part of the use that is cached files, which the kernel can drop.
_V1_MEMORY = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2_MEMORY = ("memory.max", "memory.current", ("active_file", "inactive_file"))


def cpu_quota() -> float | None:
    """Return the tightest limit, in CPUs, on this process's group and its ancestors, if any."""
    return min(_quotas(), default=None)


def free_memory() -> int | None:
    """Return the bytes left under the tightest limit on this process's group and its ancestors, if any."""
    return min((max(limit - used, 0) for limit, used in _limits_and_use()), default=None)


def memory_limit() -> int | None:
    """Return the tightest limit in bytes on this process's group and its ancestors, if any."""
    return min((limit for limit, _ in _limits_and_use()), default=None)


def _quotas() -> Iterator[float]:
    for folder, is_v1 in _groups("cpu"):
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            text = " ".join(
                (folder / name).read_text() for name in (_V1_CPU_FILES if is_v1 else _V2_CPU_FILES)
            )
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period


def _limits_and_use() -> Iterator[tuple[int, int]]:
    for folder, is_v1 in _groups("memory"):
        limit_file, usage_file, cache_keys = _V1_MEMORY if is_v1 else _V2_MEMORY
        with suppress(OSError, ValueError):
            limit = int((folder / limit_file).read_text())
            used = int((folder / usage_file).read_text())
            with suppress(OSError):
                lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
                used -= sum(int(count) for key, count in lines if key in cache_keys)
            yield limit, used


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folders of this process's group and its ancestors, and whether each is of version 1."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group_path = PurePosixPath(group.lstrip("/"))
        # In a container the mount is the group itself, whatever its name is on the host.
        for ancestor in (group_path, *group_path.parents):
            yield _MOUNT / controllers / ancestor, bool(controllers)
