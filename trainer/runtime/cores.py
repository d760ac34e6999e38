"""How much of the machine's processor this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def allowed_cores() -> int:
    """Count the logical cores that a scheduler, `taskset` and cgroup quotas leave this process."""
    return max(1, min([len(os.sched_getaffinity(0)), *_quotas()]))


def _quotas() -> Iterator[int]:
    """Yield the quotas, in whole cores, of this process's cgroup and of each one above it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 of cgroups names no controller.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            # A container sees only the top, and "max" and -1 mean no quota.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((_CGROUPS / controllers / group / f).read_text() for f in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota // period
