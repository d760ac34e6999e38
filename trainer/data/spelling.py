"""Normalizes names and values, so that two spellings of one compare equal."""

import re
import unicodedata


def name_key(name: str) -> str:
    """Normalize a column's name: `Body Mass`, `body_mass` and `BODY-MASS` are one."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def value_key(text: str) -> str:
    """Normalize a cell: `Male` is `male.`, and `12` is `12.0`. A lone letter keeps its case."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = re.sub(r"(?<=[^\W\d]{2})\.$|^(-?\d+)\.0+$", r"\1", text)
    return text.casefold() if len(text) > 1 else text


def natural_key(text: str) -> list[str | int]:
    """Sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]{1,100})", text)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
