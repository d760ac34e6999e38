"""Importing large packages quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def kept_for_good() -> Iterator[None]:
    """What is made inside lives as long as the process, so the collector need never look at it.

    That speeds up the imports and the exit, and spares forked workers from copying those pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
