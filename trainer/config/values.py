"""Reading a value in the light of its key: `no` is false for a switch, and text for a column."""

import re
from enum import Enum
from typing import Any

from trainer.schema.custom import CUSTOM, TARGET
from trainer.schema.shape import Shape, Tree
from trainer.schema.wording import spelled

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DIGIT_GROUPS = re.compile(r"(?<=[0-9])_(?=[0-9])")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOOLS = ("true", "false", "True", "False")
_NULLS = ("null", "Null", "NULL", "~", "")
_DISPUTED = re.compile(
    r"yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF|\.(nan|NaN|NAN)"
    r"|[-+]?(0[0-9]+|0x[0-9a-fA-F]+|0b[01]+|[1-9][0-9]*(:[0-5]?[0-9])+|\.(inf|Inf|INF))"
)

MISSING = "???"
"""Hydra's mark of a value that must still be given."""
MISSING_OR_ESCAPED = re.compile(r"\\*\?\?\?")


class Bare(str):
    """A scalar that stood without quotes, and so may be a number, a truth value or null."""


class Reference(str):
    """Text with a `${...}` to resolve, or `???`. Any other string is only text."""


class Disputed(str):
    """`no`, `010` or `1:30` for a key of no known kind: text, but to YAML 1.1 something else."""


class Unquoted(str):
    """`3`, `true` or `[a]` that is text for a built-in key, but would not be for an argument."""


class Edit(Enum):
    RESET = "default"
    """In place of a value: forget what earlier layers said."""


class ItemEdits(dict[str, Any]):
    """Changes to some items of a list, by index."""


class Listed(list[Any]):
    """One value, for a key that takes a list."""


class Expanded(dict[str, Any]):
    """A node that was given as one scalar, such as `relu` for `{type: relu}`."""

    text: str


def interpret(value: Any, shape: Shape) -> Any:
    """Give bare scalars their kind and spell shorthands out. What is wrong is left as it is."""
    if isinstance(value, Disputed | Unquoted | Expanded):
        return value
    if isinstance(value, dict):
        if TARGET in value and shape.target_node is None:
            shape = Shape()  # An argument of a user's class, named like a built-in type's key.
        node = {str(name): interpret(item, shape.child(name)) for name, item in value.items()}
        by_index = shape.item and node and all(name.isdecimal() for name in node)
        return ItemEdits(node) if by_index else node
    if isinstance(value, list):
        if shape.is_switch_map and all(isinstance(name, str) for name in value):
            return {str(name): {} for name in value} or all_off(shape)
        items = [_item(item, shape.item or Shape()) for item in value]
        return Listed(items) if isinstance(value, Listed) else items
    if not isinstance(value, str):
        return value
    if shape.nodes and value != MISSING:
        if not isinstance(meant := _node(value, shape), dict):
            return meant
        expanded = Expanded(meant)
        expanded.text = value
        return expanded
    scalar = _scalar(value, shape)
    if shape.item and not shape.scalars and scalar is not None and scalar not in shape.choices:
        return scalar if isinstance(scalar, Reference) else Listed([_item(value, shape.item)])
    return scalar


def as_argument(value: Any) -> Any:
    """Undo the shorthands of a built-in type's key, for a class's argument of the same name."""
    if isinstance(value, Listed):
        return as_argument(value[0])
    if isinstance(value, Expanded):
        return interpret(value.text, Shape())
    if isinstance(value, Unquoted) and value in _BOOLS:
        return _TRUTH[value.lower()]
    if isinstance(value, dict):
        return type(value)({name: as_argument(item) for name, item in value.items()})
    return [as_argument(item) for item in value] if isinstance(value, list) else value


def all_off(shape: Shape) -> Tree:
    """The value of `callbacks` that turns every node off, third-party ones too."""
    return dict.fromkeys(shape.switches) | {CUSTOM: Edit.RESET}


def _item(value: Any, shape: Shape) -> Any:
    # A column may be called `null`.
    only_text = isinstance(value, Bare) and value in _NULLS and shape.takes(str)
    return interpret(str(value) if only_text else value, shape)


def _node(text: str, shape: Shape) -> Any:
    if isinstance(text, Bare):
        truth = _TRUTH.get(text.lower())
        if not text or (truth and shape.nullable):
            return {}
        if shape.is_switch_map and text in (*_NULLS, "none"):
            return all_off(shape)
        if text in _NULLS or (truth is False and shape.nullable):
            return None
    if shape.is_switch_map:
        return {str(text): {}}
    for name in ("type", "path"):
        if name in shape.names:
            return {name: _scalar(text, shape.child(name))}
    return _scalar(text, shape)


def _scalar(text: str, shape: Shape) -> Any:
    if "${" in text or MISSING_OR_ESCAPED.fullmatch(text):
        return Reference(text)
    is_text = shape.takes(str)
    # Quotes ask for text, which they cannot mean where only a number or a truth value will do.
    never_text = shape.takes(int, float, bool) and not shape.takes(str, Any)
    is_fraction = shape.path and shape.takes(float) and 0 < (as_number(text) or 0) < 1
    if text in shape.choices or not (isinstance(text, Bare) or never_text or is_fraction):
        return str(text)
    if text in _NULLS and isinstance(text, Bare):
        return None
    if is_text and not shape.path:
        return _if_spelled_alike(text, shape)
    if text.lower() in _TRUTH and shape.takes(bool):
        return _TRUTH[text.lower()]
    if shape.takes(Any) or not shape.known:  # an argument of a third-party class
        if text.lower() in ("true", "false"):
            return _TRUTH[text.lower()]
        if _DISPUTED.fullmatch(text):
            return Disputed(text)
    if is_text and not shape.takes(int, float):
        return str(text)
    number = as_number(text if is_text else _DIGIT_GROUPS.sub("", text))
    if number is not None:
        return number
    return Unquoted(text) if isinstance(text, Bare) and text in _BOOLS else str(text)


def _if_spelled_alike(text: str, shape: Shape) -> Any:
    """Read a number only if that loses nothing: where text will do, `007` and `1.10` stay text."""
    if text.lower() in ("true", "false") and shape.takes(bool):
        return _TRUTH[text.lower()]
    value = as_number(text)
    if shape.takes(type(value)) and spelled(value) == text:
        return value
    is_only_text = value is None and text not in _BOOLS and text[0] not in "[{"
    return str(text) if is_only_text else Unquoted(text)


def as_number(text: str) -> int | float | None:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) else None
