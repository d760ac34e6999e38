"""The errors that reach a user without a traceback, and the exit statuses."""

import difflib
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75
EXIT_SIGNAL_BASE = 128


@dataclass(frozen=True)
class Problem:
    """One thing wrong with the config or an input file."""

    subject: str
    """A dotted config key, or a file with its row and column."""

    reason: str
    """What is wrong and a way out, in whole sentences. May span lines."""


class InputError(Exception):
    """Bad config or input: exit status 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(f"{p.subject}: {p.reason}" for p in problems))
        self.problems = problems


class RunError(Exception):
    """The work cannot go on, for a reason that the message gives in full: exit status 1."""


class Problems:
    """Collects problems, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self.found: list[Problem] = []

    def add(self, subject: str, reason: str) -> None:
        self.found.append(Problem(subject, reason))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Run a block, and keep the problems of its `InputError` for later."""
        try:
            yield
        except InputError as error:
            self.found.extend(error.problems)

    def raise_if_any(self) -> None:
        if self.found:
            raise InputError(*dict.fromkeys(self.found))


def refuse(subject: str, reason: str) -> InputError:
    """Make the `InputError` for a single problem."""
    return InputError(Problem(subject, reason))


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `name` was most likely meant to be, whatever its letter case."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.6)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Suggest the nearest choice, in a sentence with a leading space. Empty if none is near."""
    match = nearest(name, choices)
    return f' Did you mean "{match}"?' if match else ""


def require_linux() -> None:
    """Refuse another system at once, and not at the first call that it lacks."""
    if (system := platform.system()) != "Linux":
        raise RunError(f"train needs Linux, and this is {system}. Use a container, or WSL.")
