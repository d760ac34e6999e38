"""The values that one argument of a sweep stands for.

Commas and `choice` are cut here, so that text arrives as typed. Hydra reads the other functions.
"""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from trainer.config.flow import split_items, unquoted
from trainer.config.values import Bare, interpret
from trainer.schema.shape import Shape
from trainer.sweep import MAX_POINTS

_CALL = re.compile(
    r"(choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool)\((.*)\)", re.DOTALL
)
_MAX_CALL_LENGTH = 10_000
_SIGNIFICANT_DIGITS = 6
_AS_TEXT = "To pass it as text, put it in inner quotes: \"KEY='TEXT'\"."


@dataclass(frozen=True)
class Choices:
    """The listed values of a swept key."""

    texts: tuple[str, ...]
    """Each as it would be typed after `KEY=` in a single run."""
    stride: str | None = None
    """The distance between neighbours, if they come from a `range`."""

    def at(self, share: float) -> str:
        """The value that lies so far from the first, on a scale from 0 to just below 1."""
        return self.texts[int(share * len(self.texts))]


@dataclass(frozen=True)
class SearchInterval:
    """A range of numbers from which a search draws."""

    low: float
    high: float
    log: bool
    whole: bool

    @property
    def texts(self) -> tuple[str, str]:
        """The bounds."""
        return repr(self.low), repr(self.high)

    def at(self, share: float) -> str:
        """The number that lies so far from `low`, on a scale from 0 to just below 1."""
        low, high = self.low, self.high + self.whole
        number = low * (high / low) ** share if self.log else low + share * (high - low)
        return self.spelled(math.floor(number) if self.whole else number)

    def spelled(self, number: float) -> str:
        """A drawn number, short enough for a directory's name and to be typed again."""
        rounded = int(number) if self.whole else float(f"{number:.{_SIGNIFICANT_DIGITS}g}")
        return repr(min(max(rounded, self.low), self.high))


def quoted(text: str) -> str:
    """Put text in the quotes of Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def parse_values(text: str, shape: Shape, names: Sequence[str]) -> str | Choices | SearchInterval:
    """Parse an argument's value into one or many. `glob` chooses from `names`.

    Raises `ValueError` with the reason.
    """
    if text == "," or not isinstance(unquoted(text), Bare):
        return text
    call = _CALL.fullmatch(text)
    items = _items(text) if "," in text else [text]
    if len(items) > 1 or (text.endswith(",") and not text.endswith("\\,")):
        return _distinct(Choices(tuple(items)), shape)
    if call is None:
        return items[0]
    if call[1] == "choice":
        return _distinct(Choices(tuple(_items(call[2]))), shape)
    values = _evaluated(text, shape, names)
    return _distinct(values, shape) if isinstance(values, Choices) else values


def _items(text: str) -> list[str]:
    items = split_items(text)
    if not items or not all(items):
        raise ValueError(f"One of its values is empty. {_AS_TEXT}")
    return [item if item[0] in "'\"[{" else item.replace("\\,", ",") for item in items]


def _distinct(choices: Choices, shape: Shape) -> Choices:
    if len(choices.texts) > MAX_POINTS:
        raise ValueError(f"A sweep has at most {MAX_POINTS:,} points, and this alone gives more.")
    if not choices.texts:
        raise ValueError("It gives no value.")
    seen: list[object] = []
    for text in choices.texts:
        if (value := interpret(unquoted(text), shape)) in seen:
            raise ValueError(f"It gives the value {text} twice.")
        seen.append(value)
    return choices


def _evaluated(text: str, shape: Shape, names: Sequence[str]) -> str | Choices | SearchInterval:
    if len(text) > _MAX_CALL_LENGTH:
        raise ValueError(f"A function may be at most {_MAX_CALL_LENGTH:,} characters long.")
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        detail = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"Hydra cannot read it: {detail}.\n{_AS_TEXT}") from None
    value = override.value()
    if isinstance(value, RangeSweep):
        return _range(value)
    if isinstance(value, IntervalSweep):
        return _interval(value, shape)
    if isinstance(value, Glob):
        if not names:
            raise ValueError("glob chooses among recipes, a group's options or a key's choices.")
        if not (matches := value.filter(list(names))):
            raise ValueError(f"It matches none of {', '.join(names)}.")
        return Choices(tuple(matches))
    if shape.takes(str) and not shape.takes(int, float):
        raise ValueError(f"Hydra would respell the text. Use commas or choice.\n{_AS_TEXT}")
    if override.is_sweep_override():
        return Choices(tuple(override.sweep_string_iterator()))
    return override.get_value_element_as_str()


def _range(sweep: RangeSweep) -> Choices:
    # In decimal, so that range(0.1,0.4,0.1) ends at 0.3, and is spelled so.
    start, stop, step = (Decimal(repr(end)) for end in (sweep.start, sweep.stop, sweep.step))
    if not step or not all(end.is_finite() for end in (start, stop, step)):
        raise ValueError("A range needs finite ends, and a step other than 0.")

    def numbers() -> Iterator[Decimal]:
        for index in itertools.count():
            if (stop - (number := start + index * step)) * step <= 0:
                return
            yield number

    texts = [f"{number.normalize():f}" for number in itertools.islice(numbers(), MAX_POINTS + 1)]
    if sweep.shuffle:
        random.Random(0).shuffle(texts)
    return Choices(tuple(texts), stride=f"{abs(step).normalize():f}")


def _interval(sweep: IntervalSweep, shape: Shape) -> SearchInterval:
    low, high, log = sweep.start, sweep.end, "log" in sweep.tags
    assert low is not None and high is not None
    if unknown := sweep.tags - {"log"}:
        raise ValueError(f'There is no tag "{min(unknown)}". The only one is log.')
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise ValueError("An interval needs finite bounds, the lower one first.")
    if log and low <= 0:
        raise ValueError("On a log scale, both bounds must be above 0.")
    only_whole = shape.takes(int) and not shape.takes(float)
    if isinstance(low, int) or (only_whole and low == int(low) and high == int(high)):
        return SearchInterval(int(low), int(high), log, whole=True)
    return SearchInterval(low, high, log, whole=False)
