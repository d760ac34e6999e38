"""How much of the machine's processor this process may use."""

import os


def allowed_cores() -> int:
    """Logical cores, less those that a scheduler or `taskset` has ruled out."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
