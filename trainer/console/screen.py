"""The terminal, shared by lines of text and one live status line."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING, TextIO

from trainer.schema.redaction import redacted
from trainer.wording import without_controls

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


class Screen:
    """Prints lines, and keeps a status line below them. A closed pipe or terminal is ignored."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self.interactive = (stream or sys.stdout).isatty() and os.environ.get("TERM") != "dumb"
        self._live: Live | None = None

    def say(self, text: str) -> None:
        """Print plain text without secrets or control characters: users' values may be in it."""
        text = without_controls(redacted(text))
        with contextlib.suppress(OSError):
            if self._live:
                self._live.console.out(text, highlight=False)
            else:
                print(text, file=self._stream, flush=True)

    def show(self, status: "RenderableType") -> None:
        """Draw the status line."""
        from rich.console import Console
        from rich.live import Live

        with contextlib.suppress(OSError):
            if self._live is None:
                # No thread of its own, and no redirection: the supervisor forks.
                self._live = Live(
                    console=Console(file=self._stream),
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
                self._live.console.show_cursor()  # a kill must not leave it hidden
            self._live.update(status, refresh=True)

    def clear(self) -> None:
        """Remove the status line."""
        live, self._live = self._live, None
        if live:
            with contextlib.suppress(OSError):
                live.stop()
