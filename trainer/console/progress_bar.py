"""A progress bar on the terminal's status line."""

import shutil
import time
from collections.abc import Iterable
from datetime import timedelta

from trainer.console.screen import Screen

REDRAW_SECONDS = 0.25
GAP = "  "
_BAR_WIDTH = 12
_SECONDS_BETWEEN_ROW_LINES = 10.0


class RowProgress:
    """Shows the progress of `eval` and `predict`. A short job adds no line to a log."""

    def __init__(self, screen: Screen, total: int) -> None:
        self._screen = screen
        self._total = total
        self._done = 0
        self._interval = REDRAW_SECONDS if screen.interactive else _SECONDS_BETWEEN_ROW_LINES
        self._began = time.monotonic()
        self._due = self._began + (0 if screen.interactive else self._interval)

    def advance(self, rows: int) -> None:
        self._done, now = self._done + rows, time.monotonic()
        if now < self._due:
            return
        self._due = now + self._interval
        parts = {"rows": f"row {self._done:,}/{self._total:,}"}
        if self._done > rows:  # the first pass is a slow one
            left = (now - self._began) * (self._total / self._done - 1)
            parts["left"] = f"{timedelta(seconds=round(left))} left"
        if self._screen.interactive:
            draw_bar(self._screen, self._done, self._total, parts, dispensable=["left"])
        else:
            self._screen.say(GAP.join(parts.values()))


def draw_bar(
    screen: Screen, done: int, total: int | None, parts: dict[str, str], dispensable: Iterable[str]
) -> None:
    """Draw a bar and `parts` as the status line, dropping the `dispensable` ones until it fits."""
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    room = shutil.get_terminal_size().columns - _BAR_WIDTH - len(GAP)
    # On a narrow terminal whole parts go, as half a number would mislead.
    for name in dispensable:
        if len(GAP.join(parts.values())) > room:
            parts.pop(name, None)
    line = Table.grid(padding=(0, len(GAP)))
    line.add_column(min_width=_BAR_WIDTH)
    line.add_row(
        ProgressBar(total=total, completed=done, width=_BAR_WIDTH),
        Text(GAP.join(parts.values()), no_wrap=True, overflow="ellipsis"),
    )
    screen.show(line)
