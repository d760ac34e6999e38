"""Makes a process cheap to fork."""

import ctypes
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2**21


def move_to_huge_pages():
    """Halve the kernel's time for a fork, most of which goes to copying and freeing page tables.

    Linux before 6.1 refuses, which changes nothing else.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)
