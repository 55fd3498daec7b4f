"""The number of CPU cores available for parallel work.

`loky.cpu_count` does the same, but hosts that embed the kernel have only NumPy and Numba.
"""

import math
import os
from pathlib import Path

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # of cgroup v2, and of v1


def count_cpu_cores() -> int:
    """Return the number of cores in this process's affinity mask, limited by any CPU quota of its container."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        try:
            quota, period = (int(word) for name in names for word in (CGROUP_DIRECTORY / name).read_text().split())
        except (OSError, ValueError):  # There is no such file, or the quota is "max".
            continue
        if quota > 0:
            return min(core_count, math.ceil(quota / period))
    return core_count
