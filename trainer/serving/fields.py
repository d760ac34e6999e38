"""Finds the columns that a model reads among the fields of a request's row."""

from collections.abc import Sequence
from typing import Any

from trainer.data.spelling import name_key


def under_names(row: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Give a row's fields the spelling of `names`, so that all rows fill the same columns.

    As in a file, a nested object holds columns such as `user.age`, which are missing if it is null.
    """
    flat, known = _flattened(row), set(names)
    spellings = {name_key(field.strip()): field for field in flat if field not in known}
    nulls = {field for field, value in flat.items() if value is None}
    for name in [name for name in names if name not in flat]:
        if (field := spellings.pop(name_key(name), None)) is not None:
            flat[name] = flat.pop(field, None)
        elif parents := [field for field in nulls if name.startswith(f"{field}.")]:
            flat[name] = flat.pop(parents[0], None)
    return flat


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    flat, left = {}, list(reversed(row.items()))
    while left:
        field, value = left.pop()
        if isinstance(value, dict) and value:
            left += [(f"{field}.{inner}", each) for inner, each in reversed(value.items())]
        else:
            flat[field] = value
    return flat
