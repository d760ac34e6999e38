"""Signals that ask a run to stop."""

import signal
import time
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a helper process starts faster without the schema
    from trainer.schema.callbacks.deciders import OnRequestExitSpec

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

# Wrappers such as `timeout` may deliver one signal twice.
_ECHO_SECONDS = 1.0


class Signals:
    """A context that records stop signals, for a loop to act on. Its handlers only set flags."""

    def __init__(self, on_exit: "OnRequestExitSpec | None" = None) -> None:
        self._numbers = {*STOP_SIGNALS, *([signal.Signals[on_exit.signal]] if on_exit else [])}
        self.received: int | None = None
        self.forced = False
        """A second Ctrl-C: do not wait for the save."""
        self._first_at = 0.0

    def __enter__(self) -> "Signals":
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._previous = {
            number: signal.signal(number, self._note)
            for number in self._numbers
            if not (number == signal.SIGHUP and under_nohup)
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received is None:
            self.received, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _ECHO_SECONDS:
            self.forced = True
