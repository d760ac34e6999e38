"""Counts, lists and users' own text, as messages show them: short, and harmless to a terminal."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

LONE_SURROGATE = re.compile("[\ud800-\udfff]")
"""What bytes that are not UTF-8, or half of an escaped pair, leave in a string."""
HOLDS_LONE_SURROGATE = "holds half of a character: a lone surrogate, such as \\ud83d."

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_QUOTED = 60


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in "1 step" and "2,000 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Put `text` on one line, with what cannot be printed escaped as in JSON."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def without_controls(message: str) -> str:
    """Escape a message's control characters, other than line feeds and tabs."""
    return _CONTROL.sub(lambda match: printable(match[0]), message)


def excerpt(text: str, limit: int = 200) -> str:
    """Shorten and escape a name or string that comes from a file or from users' code."""
    return printable(_shortened(text, limit))


def quoted(text: str) -> str:
    """Shorten and escape a name or value from data, and put it in quotation marks."""
    return f'"{_unquoted(text)}"'


def _unquoted(text: str) -> str:
    return printable(_shortened(text, _LONGEST_QUOTED))


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def headline(error: BaseException) -> str:
    """Give an error's type and first line, as a library's message may run to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def first_few(items: Sequence[Item], most: int, show: Callable[[Item], str] = str) -> str:
    """List the first `most` items, and say how many more there are."""
    shown = ", ".join(map(show, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def listing(texts: Sequence[str], most: int = 12) -> str:
    """List the first few names or values from data, shortened and escaped."""
    return first_few(texts, most, _unquoted)


def format_score(value: float) -> str:
    """Spell a metric's value: four significant digits, or all the digits of a large number."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Spell the numbers with names like `valid/loss` on one line, whatever is in those names."""
    return "  ".join(
        f"{excerpt(name)} {format_score(value)}"
        for name, value in metrics.items()
        if "/" in name and isinstance(value, int | float)
    )
