"""The interface of callbacks that only watch."""

from collections.abc import Mapping
from typing import Any

from trainer.state import Lap


class Observer:
    """A callback that runs in the supervisor, and so cannot change training."""

    def on_start(self, step: int, last_step: int | None) -> None:
        """Training starts or, after a fault, goes on from `step`. An open end has no last step."""

    def on_lap(self, lap: Lap) -> None:
        """A sink has ended."""

    def on_row(self, row: Mapping[str, Any]) -> None:
        """A row was added to `metrics.jsonl`."""

    def on_rank_lap(self, rank: int, lap: Lap) -> None:
        """A rank has reported a sink. `on_lap` gets only the first report of each."""

    def on_event(self, event: Mapping[str, Any]) -> None:
        """A row was added to `events.jsonl`."""

    def on_note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        """A callback in a worker has posted something."""

    def on_tick(self) -> None:
        """Called at least 20 times a second."""

    def additions(self) -> dict[str, Any]:
        """Return fields to add to `summary.json`."""
        return {}

    def on_end(self, summary: Mapping[str, Any]) -> None:
        """The run's summary is known. `close` follows."""

    def close(self) -> None:
        """The run has ended, in whatever way."""
