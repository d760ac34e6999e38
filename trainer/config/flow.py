"""A value on the command line: Hydra's lists, mappings and quotes, around scalars as typed.

Hydra's own parser refuses `données.csv` and `Body Mass (g)`, and reads `4812_3` as 48123.
"""

import re
from typing import Any

from trainer.config.values import Bare
from trainer.config.yaml_file import MAX_DEPTH

_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\([,\[\]{}():= ])")
_NAME = re.compile(r"""('[^']*'|"[^"]*"|[^:]+)\s*:""")
_OPENERS, _CLOSERS = "([{", ")]}"


def unquoted(text: str) -> str:
    """Read one scalar: the text inside its quotes, or all of it as `Bare`."""
    match = _QUOTED.fullmatch(text)
    if not match:
        return Bare(text)
    # As in Hydra, backslashes are special only in front of a quote.
    before_quote = re.compile(rf"\\+(?={match[1]}|\Z)")
    return before_quote.sub(lambda run: "\\" * (len(run[0]) // 2), match[2])


def parse_flow(text: str) -> Any:
    """Parse a list or a mapping. Raises `ValueError` with the reason."""
    return _value(text.strip(), depth=0)


def _value(text: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"A value may nest at most {MAX_DEPTH} levels deep.")
    if not text.startswith(("[", "{")):
        scalar = unquoted(text)
        return Bare(_ESCAPE.sub(r"\1", scalar)) if isinstance(scalar, Bare) else scalar
    closer = _CLOSERS[_OPENERS.index(text[0])]
    if not text.endswith(closer):
        raise ValueError(f"Expected {closer} at the end. If it has spaces, quote the argument.")
    parts = split_items(text[1:-1])
    if closer == "]":
        return [_value(part, depth + 1) for part in parts]
    mapping = {}
    for part in parts:
        match = _NAME.match(part)
        if not match:
            raise ValueError(f'Expected "key: value" in place of "{part}".')
        name = str(unquoted(match[1].strip()))
        if name in mapping:
            raise ValueError(f'"{name}" is given twice.')
        mapping[name] = _value(part[match.end() :].strip(), depth + 1)
    return mapping


def split_items(text: str) -> list[str]:
    """Cut at the commas that stand outside quotes and brackets."""
    parts = []
    start = place = depth = 0
    previous = ","
    while place < len(text):
        character = text[place]
        # An apostrophe inside a word opens no quote.
        if previous in ",:[{" and (quoted := _QUOTED.match(text, place)):
            place = quoted.end() - 1
        elif character == "\\":
            place += 1
        elif character == "," and not depth:
            parts.append(text[start:place].strip())
            start = place + 1
        else:
            depth += (character in _OPENERS) - (character in _CLOSERS)
        if depth < 0:
            break
        previous = previous if character.isspace() else character
        place += 1
    if depth:
        raise ValueError("Its brackets do not pair up. Put quotes around an item that holds one.")
    last = text[start:].strip()
    return [*parts, last] if last else parts
