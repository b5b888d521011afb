"""The memory and CPU cores that are available to this process, including cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def _iter_cgroup_directories(controller: str, root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroup (v1 or v2) and its ancestors, any of which may set a limit."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            process_cgroup = Path(path.lstrip("/"))
            yield from (mount / directory for directory in (process_cgroup, *process_cgroup.parents))


def _read_fields(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []


def read_cgroup_memory_headroom(root: Path = Path("/")) -> float:
    headroom = math.inf
    for directory in _iter_cgroup_directories("memory", root):
        limit = _read_fields(directory / "memory.max") or _read_fields(directory / "memory.limit_in_bytes")
        usage = _read_fields(directory / "memory.current") or _read_fields(directory / "memory.usage_in_bytes")
        if limit and usage and limit != ["max"]:
            fields = _read_fields(directory / "memory.stat")
            stat = dict(zip(fields[::2], fields[1::2], strict=True))
            # Usage includes the page cache, such as a recent download, which the kernel can reclaim.
            page_cache_bytes = sum(
                int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("inactive_file", "active_file")
            )
            headroom = min(headroom, int(limit[0]) - int(usage[0]) + page_cache_bytes)
    return headroom


def read_cgroup_cpu_quota(root: Path = Path("/")) -> float:
    cores = math.inf
    for directory in _iter_cgroup_directories("cpu", root):
        quota = _read_fields(directory / "cpu.max") or _read_fields(directory / "cpu.cfs_quota_us") + _read_fields(
            directory / "cpu.cfs_period_us"
        )
        if quota and quota[0] not in ("max", "-1"):
            cores = min(cores, int(quota[0]) / int(quota[1]))
    return cores


def get_available_memory() -> int:
    import psutil  # Only a CPU engine needs it.

    return int(min(psutil.virtual_memory().available, read_cgroup_memory_headroom()))


def get_gpu_host_memory_budget() -> int:
    """Return the host memory budget of a GPU engine: most of the RAM, since such a host runs little else."""
    return int(min(0.75 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), read_cgroup_memory_headroom()))


def count_usable_cores() -> int:
    """Count the usable physical cores. A second thread on a core would only compete for its vector units."""
    import psutil

    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return max(1, int(min(psutil.cpu_count(logical=False) or 1, affinity_count, read_cgroup_cpu_quota())))
