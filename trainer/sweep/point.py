"""One point of a sweep, and the name of its directory."""

import hashlib
import json
import re
from dataclasses import dataclass

from trainer.config.flow import unquoted
from trainer.schema.run import REPEATS

_LONGEST_NAME = 120
_PLAIN = re.compile(r"([a-z0-9.+-][a-z0-9_.+-]*)?[a-z0-9]")
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")

Values = tuple[tuple[str, str], ...]
"""Swept keys, each with its value as typed."""


@dataclass(frozen=True)
class Point:
    """One combination of the swept values."""

    values: Values
    words: tuple[str, ...]
    """The arguments of the `train` command that it is."""

    @property
    def setting(self) -> Values:
        """The swept values without seeds and folds, over which results are averaged."""
        return tuple((key, text) for key, text in self.values if key not in REPEATS)

    @property
    def repeat(self) -> Values:
        """The swept seeds and folds."""
        return tuple((key, text) for key, text in self.values if key in REPEATS)

    @property
    def shown(self) -> dict[str, str]:
        return {key: str(unquoted(text)) for key, text in self.values}

    @property
    def name(self) -> str:
        """The name of its directory, which depends on its values alone.

        So a sweep can be reordered and extended. Where the name leaves something out, or a file
        system might ignore its case, a hash ends it.
        """
        values = sorted(self.values)
        name = ",".join(f"{_slug(key)}={_slug(text)}" for key, text in values)
        plain = all(_PLAIN.fullmatch(part) for pair in values for part in pair)
        if plain and len(name) <= _LONGEST_NAME:
            return name or "point"
        digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()
        return f"{name[:_LONGEST_NAME]}@{digest[:12]}"


def _slug(text: str) -> str:
    return _UNSAFE.sub("_", text).strip("_")
