"""When two texts mean the same, and how to show a user's text in a message."""

import json
import re
import unicodedata
from collections.abc import Sequence

_LONGEST_SHOWN = 60


def name_key(name: str) -> str:
    """Equal for `Body Mass`, `body_mass` and `BODY-MASS`."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def value_key(text: str) -> str:
    """Equal for `Male`, `male.` and `MALE`, and for `12` and `12.0`. A lone letter keeps case."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = re.sub(r"(?<=[^\W\d]{2})\.$|^(-?\d+)\.0+$", r"\1", text)
    return text.casefold() if len(text) > 1 else text


def natural_key(text: str) -> list[str | int]:
    """Sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]{1,100})", text)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def quoted(text: str) -> str:
    """Short, on one line, and harmless to a terminal."""
    if len(text) > _LONGEST_SHOWN:
        text = text[:_LONGEST_SHOWN] + "..."
    return f'"{printable(text)}"'


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def listing(texts: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(quoted(text)[1:-1] for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
