"""Shows how far tokenizing has come."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from trainer.console.progress_bar import GAP, REDRAW_SECONDS, draw_bar
from trainer.console.screen import Screen

_SECONDS_BETWEEN_LINES = 5.0
_quiet = ContextVar("quiet", default=False)


@contextmanager
def quiet(wanted: bool) -> Iterator[None]:
    """Show no progress of the data that is prepared in this block."""
    token = _quiet.set(wanted)
    try:
        yield
    finally:
        _quiet.reset(token)


class Progress:
    """A bar on a terminal, or a line now and then in a log. Quick work shows nothing."""

    def __init__(self, title: str, total_bytes: int) -> None:
        self._title, self._total = title, max(1, total_bytes)
        self._screen = Screen(sys.stderr)
        self._interval = REDRAW_SECONDS if self._screen.interactive else _SECONDS_BETWEEN_LINES
        self._began = time.monotonic()
        self._due = self._began + self._interval
        self._done = self._cached = 0

    def advance(self, size: int, *, cached: bool) -> None:
        """Count bytes of the files as they lie on disk."""
        self._done, self._cached = self._done + size, self._cached + size * cached
        if (now := time.monotonic()) < self._due or _quiet.get():
            return
        self._due = now + self._interval
        amount = f"{self._done / 1e6:,.0f}/{self._total / 1e6:,.0f} MB"
        parts = {"title": f"tokenizing {self._title}", "amount": amount}
        if worked := self._done - self._cached:
            left = (now - self._began) * max(0, self._total - self._done) / worked
            parts["left"] = f"{timedelta(seconds=round(left))} left"
        if self._screen.interactive:
            draw_bar(self._screen, self._done, self._total, parts, dispensable=["left", "title"])
        else:
            self._screen.say(GAP.join(parts.values()))

    def say_waiting(self) -> None:
        if not _quiet.get():
            self._screen.say(f"note: Waiting for another launch that tokenizes {self._title}.")

    def close(self) -> None:
        self._screen.clear()
