"""Telling the user which value of a key is at fault, and who set it."""

from collections.abc import Iterable
from pathlib import Path

from trainer.config.layers import SAVED, Stack
from trainer.config.paths import displayed
from trainer.errors import Problem
from trainer.schema.base import Key
from trainer.schema.shape import dotted, shape_at, value_at
from trainer.schema.wording import spelled

LONGEST_VALUE_SHOWN = 200

_ABSENT = object()


def located(problems: Iterable[Problem], stack: Stack, home: Path) -> list[Problem]:
    """Add its value and origin to each key: `data.label=Species (recipes/penguins.yaml)`."""
    # A name may hold a dot, so a subject cannot simply be split.
    keys = {dotted(key): key for key in stack.origins}
    result = []
    for problem in dict.fromkeys(problems):
        key = keys.get(problem.subject) or tuple(problem.subject.split("."))
        result.append(Problem(problem.subject + _details(key, stack, home), problem.reason))
    return result


def _details(key: Key, stack: Stack, home: Path) -> str:
    shape, value = shape_at(key, stack.tree), value_at(stack.tree, key, _ABSENT)
    origin = stack.origins.get(key)
    if value is _ABSENT:
        if shape.nodes or shape.default is None:
            return ""
        value, origin = shape.default, "default"
    where = f" ({origin})" if origin else ""
    if isinstance(value, dict) or not shape.known:
        return where
    text = spelled(value)
    if shape.path and origin == SAVED:
        text = displayed(text, home)
    if len(text) > LONGEST_VALUE_SHOWN:
        text = text[:LONGEST_VALUE_SHOWN] + "..."
    return f"={text}{where}"
