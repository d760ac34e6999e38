"""The terminal, shared by lines of text and one live status line."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainer.spec.redaction import redacted
from trainer.wording import without_controls

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


class Screen:
    def __init__(self) -> None:
        self.interactive = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._live: Live | None = None

    def say(self, text: str) -> None:
        """Print plain text: users' names and values may be in it."""
        text = without_controls(redacted(text))
        with _whether_or_not_read():
            if self._live:
                self._live.console.out(text, highlight=False)
            else:
                print(text, flush=True)

    def show(self, status: "RenderableType") -> None:
        from rich.live import Live

        with _whether_or_not_read():
            if self._live is None:
                # No thread of its own, and no redirection: the supervisor forks.
                self._live = Live(
                    auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
                )
                self._live.start()
                self._live.console.show_cursor()  # a kill must not leave it hidden
            self._live.update(status, refresh=True)

    def clear(self) -> None:
        live, self._live = self._live, None
        if live:
            with _whether_or_not_read():
                live.stop()


@contextlib.contextmanager
def _whether_or_not_read() -> Iterator[None]:
    """A closed pipe or terminal is no reason to lose a run."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
