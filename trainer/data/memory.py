"""Refuses data that would not fit in memory, before the system kills the process for it."""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from trainer.errors import refuse

MOST_THREADS = 8
"""That decode pictures at once."""
_CGROUPS = Path("/sys/fs/cgroup")
# By controller, for cgroup v2 and v1: the limit's file, and what of `memory.stat` cannot be freed.
_ACCOUNTS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_NEGLIGIBLE_BYTES = 2**24
# Measured, for the label, place and hash of each of an array's examples.
_MEMORY_PER_EXAMPLE = 250
_ONE_AT_A_TIME = threading.RLock()
_WAY_OUT = "Use less data, or give the run more memory."


def available_memory() -> tuple[int, str]:
    """The bytes that this process can still take, and what limits them."""
    rooms = [(psutil.virtual_memory().available, "the machine's free memory")]
    rooms += [(room, "the cgroup's memory limit") for _, room in _cgroup_limits()]
    # Not the virtual size: allocators reserve address space that they then fill.
    used = psutil.Process().memory_info().rss
    for kind, name in ((resource.RLIMIT_AS, "ulimit -v"), (resource.RLIMIT_DATA, "ulimit -d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append((max(0, limit - used), f"the limit of {name}"))
    return min(rooms)


def total_memory() -> int:
    """The bytes that the machine has, or that a cgroup allows, whatever is in use."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def check_memory(needed: int, path: Path, key: str) -> None:
    """Refuse a file that needs more bytes than are left."""
    if shortage := _shortage(needed):
        raise refuse(key, f"{path} {shortage}. {_WAY_OUT}")


def check_examples(count: int, path: Path) -> None:
    """Refuse more examples than memory has room to list, even if their inputs are mapped."""
    if shortage := _shortage(_MEMORY_PER_EXAMPLE * count):
        raise refuse(str(path), f"With {count:,} examples it {shortage}. {_WAY_OUT}")


@contextmanager
def room_for(needed: int) -> Iterator[None]:
    """Has threads take turns if they might not all fit. A MemoryError if not even one does."""
    with _ONE_AT_A_TIME if _shortage(MOST_THREADS * needed) else nullcontext():
        if shortage := _shortage(needed):
            raise MemoryError(f"it {shortage}")
        yield


@contextmanager
def within_memory(key: str) -> Iterator[None]:
    """Turns a failed allocation into a refusal of the data that config `key` names."""
    try:
        yield
    except MemoryError:
        reason = f"The data needs more memory than {available_memory()[1]} leaves. {_WAY_OUT}"
        raise refuse(key, reason) from None


def _shortage(needed: int) -> str | None:
    if needed < _NEGLIGIBLE_BYTES:
        return None
    room, limit = available_memory()
    wanted, left = (f"{size / 2**20:,.0f} MiB" for size in (needed, room))
    return f"needs {wanted} of memory or more, and {limit} leaves {left}" if needed > room else None


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and the memory left, of the process's cgroup and of each above it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        limit_file, held = _ACCOUNTS[controller]
        own = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted, or "max"
                limit = int((folder / limit_file).read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, max(0, limit - sum(int(usage.get(kind, 0)) for kind in held))
