"""What `eval` and `predict` show on standard error while they work."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from trainer.console.progress_bar import RowProgress
from trainer.console.screen import Screen
from trainer.schema.run import RunSpec
from trainer.wording import printable


def print_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        print(printable(f"note: {notice}"), file=sys.stderr)


def for_terminal(text: str) -> str:
    """Spell out control characters, all but line feeds and tabs."""
    return re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)


@contextmanager
def showing_progress(spec: RunSpec, total: int) -> Iterator[Callable[[int], None] | None]:
    """Give a function that counts rows on the screen, or None under a quiet `logging.level`."""
    screen = Screen(sys.stderr)
    try:
        yield None if spec.logging.level == "warning" else RowProgress(screen, total).advance
    finally:
        screen.clear()
