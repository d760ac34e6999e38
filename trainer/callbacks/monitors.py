"""Printing the loss and the time of a step."""

from collections.abc import Mapping
from typing import Any

from trainer.callbacks.observer import Observer, format_metrics
from trainer.callbacks.screen import Screen
from trainer.schema.callbacks.console import TimeMonitorSpec
from trainer.state import Lap


class LossMonitor(Observer):
    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def on_row(self, row: Mapping[str, Any]) -> None:
        self._screen.say(f"epoch {row['epoch']:,}  step {row['step']:,}  {format_metrics(row)}")


class TimeMonitor(Observer):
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
