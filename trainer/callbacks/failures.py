"""Reporting that a callback cannot keep its records, which never fails the run."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.callbacks.observer import Observer
from trainer.wording import printable

TOPIC = "callback_failed"

Warn = Callable[[str], None]


def reason_of(error: Exception) -> str:
    """Describe an error in a few words."""
    return (isinstance(error, OSError) and error.strerror) or f"{type(error).__name__}: {error}"


def from_worker(post: Callable[..., None], callback: str) -> Warn:
    """Make a function by which a worker's callback reports to the supervisor's `FailureLog`."""
    return lambda reason: post(TOPIC, callback=callback, reason=reason)


class FailureLog(Observer):
    """Logs each failure once. It is in the supervisor, as a worker's callbacks are rebuilt."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._told: set[tuple[str, str]] = set()

    def tell(self, callback: str, reason: str) -> None:
        if (callback, reason) not in self._told:
            self._told.add((callback, reason))
            message = f"callbacks.{callback}: {printable(reason)} The run goes on."
            self._emit(TOPIC, callback=callback, reason=reason, message=message)

    def on_note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        if topic == TOPIC:
            self.tell(fields["callback"], fields["reason"])
