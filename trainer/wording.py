"""Counts, lists and users' own text, as messages show them: short, and harmless to a terminal."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_QUOTED = 60


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """On one line, with what cannot be printed spelt as in JSON."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def without_controls(message: str) -> str:
    """A whole message, which keeps its line feeds and tabs."""
    return _CONTROL.sub(lambda match: printable(match[0]), message)


def excerpt(text: str, limit: int = 200) -> str:
    """The start of a name or string from a model file."""
    return printable(_shortened(text, limit))


def quoted(text: str) -> str:
    """The start of a name or value from data, in quotation marks."""
    return f'"{_unquoted(text)}"'


def _unquoted(text: str) -> str:
    return printable(_shortened(text, _LONGEST_QUOTED))


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def headline(error: BaseException) -> str:
    """Its type and its first line, where a library's message runs to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def first_few(items: Sequence[Item], most: int, show: Callable[[Item], str] = str) -> str:
    """The first `most` items, and how many more there are."""
    shown = ", ".join(map(show, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def listing(texts: Sequence[str], most: int = 12) -> str:
    """The first few names or values from data."""
    return first_few(texts, most, _unquoted)


def format_score(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"


def format_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {format_score(value)}"
        for name, value in metrics.items()
        if "/" in name and isinstance(value, int | float)
    )
