"""The usable CPU count of this process. Native libraries use the host's count, even in a container.

Imports only the standard library, because thread limits must be set before numpy and torch are imported.
"""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
"""For cgroup v2 and v1: the files that together hold the quota and the period."""


def read_cpu_quota() -> int | None:
    """Return the minimum quota of this process's cgroups and their ancestors, rounded up to CPUs; None if unlimited."""
    directories, quotas = {CGROUP_ROOT, CGROUP_ROOT / "cpu"}, []
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            path = PurePosixPath(group.lstrip("/"))
            directories |= {CGROUP_ROOT / controllers / ancestor for ancestor in (path, *path.parents)}
    for directory in directories:
        for filenames in QUOTA_FILES:
            with suppress(OSError, ValueError):  # An unlimited quota is "max" in v2, and -1 in v1.
                quota, period = map(int, " ".join((directory / name).read_text() for name in filenames).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is set, and otherwise the CPU count allowed by the affinity mask and the quota."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(requested):
        return int(requested)
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(affinity_count, read_cpu_quota() or affinity_count)
