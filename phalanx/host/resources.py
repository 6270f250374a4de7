"""What this process may use of its machine, within the limits of its control groups and of those above them."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROC = Path("/proc/self")


def available_memory() -> int:
    """The bytes that can still be taken."""
    available = psutil.virtual_memory().available
    for group, version in _groups("memory"):
        # A group with no limit has "max" for it, or no such file.
        with contextlib.suppress(OSError, ValueError):
            available = min(available, _memory_left(group, version))
    return available


def total_memory() -> int:
    """The bytes that all processes may hold together."""
    total = psutil.virtual_memory().total
    for group, version in _groups("memory"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int((group / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text()))
    return total


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for group, version in _groups("cpu"):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (group / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return min(cores, psutil.cpu_count(logical=False) or cores)


def _memory_left(group: Path, version: int) -> int:
    """Usage includes the page cache, which holds a checkpoint that was just read, and which the kernel takes back.

    Pages of files that are mapped are in use, so they stay counted. The kernel's count of those includes mapped shared
    memory, such as held weights, which is in the usage already and is no part of the page cache.
    """
    stats = {name: int(size) for name, size in map(str.split, (group / "memory.stat").read_text().splitlines())}
    if version == 2:
        limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
        names = "active_file", "inactive_file", "file_mapped", "shmem"
    else:
        limit, used = (int((group / f"memory.{name}_in_bytes").read_text()) for name in ("limit", "usage"))
        # It also covers groups above those that a container can see.
        limit = min(limit, stats.get("hierarchical_memory_limit", limit))
        names = "total_active_file", "total_inactive_file", "total_mapped_file", "total_shmem"
    active, inactive, mapped, shared = (stats.get(name, 0) for name in names)
    return max(0, limit - used + max(0, active + inactive - max(0, mapped - shared)))


def _groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folders of our group and of each visible one above it, with their cgroup version. A machine may mix both."""
    try:
        memberships, mounts = ((_PROC / name).read_text().splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    # Version 2 has one hierarchy, whose list of controllers is empty.
    paths = {name: path for _, names, path in (line.split(":", 2) for line in memberships) for name in names.split(",")}
    for mount in mounts:
        _, _, _, root, folder, *_, options = mount.split()
        if " - cgroup2 " in mount:
            version, path = 2, Path(paths.get("", "/"))
        elif " - cgroup " in mount and controller in options.split(","):
            version, path = 1, Path(paths.get(controller, "/"))
        else:
            continue
        # A container's mount often starts at its own group, and not at the root from which the path is given.
        inside = path.relative_to(root) if path.is_relative_to(root) else Path()
        yield from ((Path(folder, level), version) for level in (inside, *inside.parents))
