"""Printing progress: the progress line, the loss monitor and the time monitor."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from trainer.callbacks.observer import Observer
from trainer.console.progress_bar import GAP, REDRAW_SECONDS, draw_bar
from trainer.console.screen import Screen
from trainer.schema.callbacks.console import ProgressSpec, TimeMonitorSpec
from trainer.state import Lap
from trainer.wording import format_metrics

_MARKS_FOR_SPEED = 50
_MOST_VALIDATION_METRICS, _MOST_TERMS = 2, 4


class ProgressDisplay(Observer):
    """Shows a live bar on a terminal, and plain lines in a log."""

    def __init__(
        self,
        spec: ProgressSpec,
        screen: Screen,
        objective: str = "valid/loss",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._objective = objective
        self._screen = screen
        self._clock = clock
        self._period = REDRAW_SECONDS if screen.interactive else spec.every.amount
        self._marks: deque[tuple[float, int]] = deque(maxlen=_MARKS_FOR_SPEED)
        self._last_step: int | None = None
        self._validation: dict[str, str] = {}
        self._terms: dict[str, str] = {}
        self._unshown: Lap | None = None
        self._due = self._lap_at = 0.0

    def on_start(self, step: int, last_step: int | None) -> None:
        self._last_step = last_step
        self._marks.clear()  # the speed counts from the first step, which is a slow one

    def on_row(self, row: Mapping[str, Any]) -> None:
        shown = {name: text for name in row if (text := format_metrics({name: row[name]}))}
        if row.get("step") == 0:
            self._screen.say(f"before training{GAP}{format_metrics(row)}")
        elif names := [name for name in shown if name.startswith("valid/")]:
            others = [name for name in names if name != self._objective]
            hidden = others[_MOST_VALIDATION_METRICS - (self._objective in names) :]
            self._validation = {name: shown[name] for name in names if name not in hidden}
        if "train/loss" in row:
            names = [name for name in shown if name.startswith("train/") and name != "train/loss"]
            self._terms = {name: shown[name] for name in names[:_MOST_TERMS]}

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
            self._show(self._unshown, ended=True)
        self._screen.clear()

    def _show(self, lap: Lap, ended: bool = False) -> None:
        self._unshown = None
        began, first = self._marks[0] if self._marks else (self._lap_at, lap.step)
        speed = (lap.step - first) / (self._lap_at - began) if self._lap_at > began else 0.0
        total = self._last_step
        parts = {
            "step": f"step {lap.step:,}" + (f"/{total:,}" if total else ""),
            "epoch": f"epoch {lap.epoch:,}",
        }
        if lap.loss is not None:
            parts["loss"] = f"loss {lap.loss:.4g}"
        if speed:
            parts["speed"] = f"{speed:,.{0 if speed >= 100 else 1}f} steps/s"
        if speed and total and lap.step < total and not ended:
            parts["left"] = f"{timedelta(seconds=round((total - lap.step) / speed))} left"
        parts |= self._validation | self._terms
        if self._screen.interactive:
            self._draw(parts, lap.step)
        else:
            self._screen.say(GAP.join(parts.values()))

    def _draw(self, parts: dict[str, str], step: int) -> None:
        dispensable = (*reversed(self._terms), *self._validation, "epoch", "speed", "left", "loss")
        draw_bar(self._screen, step, self._last_step, parts, dispensable)


class LossMonitor(Observer):
    """Prints every row of `metrics.jsonl`."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def on_row(self, row: Mapping[str, Any]) -> None:
        self._screen.say(f"epoch {row['epoch']:,}  step {row['step']:,}  {format_metrics(row)}")


class TimeMonitor(Observer):
    """Prints the mean time of a step at intervals."""

    def __init__(self, spec: TimeMonitorSpec, screen: Screen, steps_per_epoch: int) -> None:
        self._screen = screen
        self._every_steps = spec.every.steps(steps_per_epoch)
        self._every_seconds = spec.every.seconds
        self._step = self._steps = 0
        self._seconds = self._data_seconds = 0.0

    def on_lap(self, lap: Lap) -> None:
        self._step = lap.step
        self._steps += lap.steps
        self._seconds += lap.seconds
        self._data_seconds += lap.data_seconds
        if self._every_steps:
            due = lap.step % self._every_steps < lap.steps
        else:
            due = self._seconds >= (self._every_seconds or 0)
        if due:
            self._report()

    def close(self) -> None:
        if self._steps:
            self._report()

    def _report(self) -> None:
        self._screen.say(
            f"step {self._step:,}  {self._steps:,} steps in {self._seconds:.3f} s  "
            f"{1000 * self._seconds / self._steps:.3f} ms a step  "
            f"{1000 * self._data_seconds / self._steps:.3f} ms of it waiting for data"
        )
        self._steps, self._seconds, self._data_seconds = 0, 0.0, 0.0
