"""The interface of callbacks that only watch."""

from collections.abc import Mapping
from typing import Any

from trainer.state import Lap


class Observer:
    def on_start(self, step: int, last_step: int | None) -> None:
        """Training starts or, after a fault, goes on from `step`. An open end has no last step."""

    def on_lap(self, lap: Lap) -> None:
        """A sink has ended."""

    def on_row(self, row: Mapping[str, Any]) -> None:
        """A row was added to `metrics.jsonl`."""

    def close(self) -> None:
        """The run has ended, in whatever way."""


def format_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if abs(value) < 1e4 else f"{name} {value:,.0f}"
        for name, value in metrics.items()
        if "/" in name and isinstance(value, int | float)
    )
