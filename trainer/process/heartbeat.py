"""A worker's signs of life, from which the supervisor tells stuck from slow from waiting."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Heartbeat:
    """Records whether a worker is progressing, waiting for others or doing slow work."""

    def __init__(self) -> None:
        self.ticks = 0
        """Grows whenever the worker gets somewhere."""
        self.waiting = False
        """Whether it is blocked on others, and so is not to blame for standing still."""
        self.activity: str | None = None
        """The slow work that it is doing, if any."""
        self.announce: Callable[[], None] = lambda: None
        self.account: Callable[[str, float], None] = lambda activity, seconds: None
        """Called with each finished activity and its seconds, less those of nested ones."""
        self.waited = 0.0
        """The total seconds spent waiting."""
        self._waiting_since = 0.0
        self._accounted = 0.0

    @contextmanager
    def slow_work(self, activity: str) -> Iterator[None]:
        """Mark work that may take much longer than a step."""
        outer, self.activity = self.activity, activity
        self.ticks += 1
        # Announced now: native code may keep the heartbeat's thread from running.
        self.announce()
        began, accounted = time.perf_counter(), self._accounted
        try:
            yield
        finally:
            self.activity = outer
            self.ticks += 1
            seconds = time.perf_counter() - began
            self.account(activity, seconds - (self._accounted - accounted))
            self._accounted = accounted + seconds

    def __enter__(self) -> None:
        """Mark a wait for others. Not a generator, as it is on every step's path."""
        self.waiting = True
        self._waiting_since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.waiting = False
        self.waited += time.perf_counter() - self._waiting_since
        self.ticks += 1
