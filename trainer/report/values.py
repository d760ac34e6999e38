"""Values from files that may hold anything, and how the page spells them."""

import json
import math
import time
from typing import Any

ABSENT = "\N{EN DASH}"
LARGEST = 1e300
"""Beyond this, the span of an axis could overflow."""


def as_number(value: Any) -> float | None:
    """Return `value` if it is a finite number, and otherwise None."""
    return value if type(value) in (int, float) and abs(value) <= LARGEST else None


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def numbers_in(value: Any) -> dict[str, float]:
    """Return those entries of a mapping that are finite numbers."""
    return {name: each for name, each in as_mapping(value).items() if as_number(each) is not None}


def number(value: Any, digits: int = 4) -> str:
    if as_number(value) is None:
        return ABSENT
    if 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return scientific(value, digits)


def scientific(value: float, digits: int = 3) -> str:
    """Spell a number as in 250 and 2.5e9."""
    mantissa, _, exponent = f"{value + 0.0:.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def abridged(value: float, digits: int = 3) -> str:
    """Spell a number as in 1.5k and 20M."""
    if not 1e3 <= abs(value) < 1e18:
        return number(value, digits)
    power = int(math.log10(abs(value))) // 3
    return f"{value / 1000**power:.{max(digits, 3)}g}{'kMGTP'[power - 1]}"


def share(fraction: float) -> str:
    """Spell a fraction as a percentage."""
    return "<0.1%" if 0 < fraction < 0.0005 else f"{100 * fraction:.1f}%"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def spelled(value: Any, limit: int = 400) -> str:
    """Spell a value as a config would."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return shortened(text, limit)
