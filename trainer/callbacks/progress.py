"""A live bar on a terminal, and plain lines in a log."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from trainer.callbacks.observer import Observer, format_metrics
from trainer.callbacks.screen import Screen
from trainer.spec.callbacks import ProgressSpec
from trainer.state import Lap

_REDRAW_SECONDS = 0.1
_MARKS_FOR_SPEED = 50


class Progress(Observer):
    def __init__(
        self, spec: ProgressSpec, screen: Screen, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._screen = screen
        self._clock = clock
        self._period = _REDRAW_SECONDS if screen.interactive else spec.every.amount
        self._marks: deque[tuple[float, int]] = deque(maxlen=_MARKS_FOR_SPEED)
        self._last_step: int | None = None
        self._validation = ""
        self._unshown: Lap | None = None
        self._due = self._lap_at = 0.0

    def on_start(self, step: int, last_step: int | None) -> None:
        self._last_step = last_step
        self._marks.clear()  # the speed counts from the first step, which is a slow one

    def on_row(self, row: Mapping[str, Any]) -> None:
        if validation := [(name, value) for name, value in row.items() if "valid/" in name]:
            self._validation = format_metrics(dict(validation[:2]))

    def on_lap(self, lap: Lap) -> None:
        self._unshown, now = lap, self._clock()
        self._lap_at = now
        if not self._marks or now >= self._due:
            self._due = now + self._period
            self._marks.append((now, lap.step))
            if lap.step != self._last_step:  # that one waits for its evaluation
                self._show(lap)

    def close(self) -> None:
        if self._unshown and not self._screen.interactive:
            self._show(self._unshown)
        self._screen.clear()

    def _show(self, lap: Lap) -> None:
        self._unshown = None
        began, first = self._marks[0] if self._marks else (self._lap_at, lap.step)
        speed = (lap.step - first) / (self._lap_at - began) if self._lap_at > began else 0.0
        total = self._last_step
        parts = [f"step {lap.step:,}" + (f"/{total:,}" if total else ""), f"epoch {lap.epoch:,}"]
        if lap.loss is not None:
            parts.append(f"loss {lap.loss:.4g}")
        if speed:
            parts.append(f"{speed:,.{0 if speed >= 100 else 1}f} steps/s")
        if speed and total and lap.step < total:
            parts.append(f"{timedelta(seconds=round((total - lap.step) / speed))} left")
        text = "  ".join([*parts, self._validation]).rstrip()
        if self._screen.interactive:
            self._draw(text, lap.step)
        else:
            self._screen.say(text)

    def _draw(self, text: str, step: int) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 2))
        line.add_column(min_width=12)
        line.add_row(
            ProgressBar(total=self._last_step, completed=step, width=12),
            Text(text, no_wrap=True, overflow="ellipsis"),
        )
        self._screen.show(line)
