"""Intervals and durations: `100`, `2epochs`, `30s`, `5min`, `4h`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

Unit = Literal["steps", "epochs", "seconds"]

_PATTERN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*")
_UNITS: dict[str, tuple[Unit, float]] = {
    "": ("steps", 1),
    "step": ("steps", 1),
    "steps": ("steps", 1),
    "epoch": ("epochs", 1),
    "epochs": ("epochs", 1),
    "s": ("seconds", 1),
    "min": ("seconds", 60),
    "h": ("seconds", 3600),
}
_EXAMPLES: dict[Unit, str] = {
    "steps": "a whole number of steps (100)",
    "epochs": "whole epochs (2epochs)",
    "seconds": "a time with its unit (30s, 5min, 4h)",
}
_LARGEST = 10**15


@dataclass(frozen=True)
class Interval:
    """A length in steps, epochs or seconds."""

    amount: float
    unit: Unit

    @property
    def seconds(self) -> float | None:
        """The length in seconds; None if it is counted in steps or epochs."""
        return self.amount if self.unit == "seconds" else None

    def steps(self, steps_per_epoch: int) -> int | None:
        """The length in steps; None if it is a time."""
        if self.unit == "seconds":
            return None
        return int(self.amount) * (steps_per_epoch if self.unit == "epochs" else 1)

    def written(self) -> int | str:
        """As a config spells it."""
        if self.unit == "steps":
            return int(self.amount)
        if self.unit == "epochs":
            return f"{int(self.amount)}epochs"
        for suffix, size in (("h", 3600), ("min", 60)):
            if self.amount and self.amount % size == 0:
                return f"{int(self.amount // size)}{suffix}"
        return f"{self.amount:f}".rstrip("0").rstrip(".") + "s"

    def __str__(self) -> str:
        if self.unit == "seconds":
            return str(self.written())
        return self.unit[:-1] if self.amount == 1 else f"{int(self.amount):,} {self.unit}"


def _parser(*units: Unit, zero: bool = False) -> PlainValidator:
    expected = "Expected " + " or ".join(_EXAMPLES[unit] for unit in units)

    def parse(value: Any) -> Interval:
        if isinstance(value, Interval):
            value = value.written()
        match = _PATTERN.fullmatch(str(value).lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f"{expected}.")
        unit, scale = _UNITS[match[2]]
        amount = round(float(match[1]) * scale, 6)
        if unit not in units or amount > _LARGEST or (unit != "seconds" and amount % 1):
            raise ValueError(f"{expected}.")
        if amount == 0 and not zero:
            raise ValueError(f"{expected}, above zero.")
        return Interval(amount, unit)

    return PlainValidator(parse)


_WRITTEN = PlainSerializer(Interval.written)

Every = Annotated[Interval, _parser("steps", "epochs", "seconds"), _WRITTEN]
"""How often something happens."""
Span = Annotated[Interval, _parser("steps", "epochs"), _WRITTEN]
"""A stretch of training. Never a time: the weights must not depend on the clock."""
SpanOrZero = Annotated[Interval, _parser("steps", "epochs", zero=True), _WRITTEN]
Duration = Annotated[Interval, _parser("seconds"), _WRITTEN]

EVERY_EPOCH = Interval(1, "epochs")
