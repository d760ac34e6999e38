"""A sweep's arguments, sorted into those that vary, those that do not, and Hydra's own."""

import itertools
import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer.config.arguments import assignment
from trainer.config.library import EXPERIMENT, Library
from trainer.errors import Problems, refuse
from trainer.schema.base import Key, Role
from trainer.schema.run import REPEATS
from trainer.schema.shape import dotted, shape_at
from trainer.schema.sweep import HalvingSpec
from trainer.sweep import MAX_POINTS
from trainer.sweep.grammar import Choices, SearchInterval, parse_values
from trainer.sweep.point import Point

_MOST_CORNERS = 128
_USUAL_TRIALS = 27
_SEARCHES = "add hydra/sweeper=optuna or hydra/sweeper=halving"
_FOR_THE_SWEEP = re.compile(r"(~|\+{0,2})hydra[./](sweep|launcher|mode)")


@dataclass(frozen=True)
class SweepAxis:
    """A swept key with its values."""

    key: str
    values: Choices | SearchInterval
    word: str
    """The argument that it comes from."""

    @property
    def extremes(self) -> tuple[str, ...]:
        """Every choice, but of an interval or a range only the bounds."""
        values = self.values
        if isinstance(values, Choices) and values.stride and len(values.texts) > 2:
            return min(values.texts, key=float), max(values.texts, key=float)
        return values.texts


@dataclass(frozen=True)
class Space:
    """A sweep's arguments in order, from which its points are made."""

    arguments: tuple[str | SweepAxis, ...]
    hydra_words: tuple[str, ...]

    @property
    def axes(self) -> list[SweepAxis]:
        return [argument for argument in self.arguments if isinstance(argument, SweepAxis)]

    @property
    def searched(self) -> list[SweepAxis]:
        """The axes that make a setting. Results are averaged over the others."""
        return [axis for axis in self.axes if axis.key not in REPEATS]

    def repeats(self, trials: int) -> int:
        """The points of one setting. A search that would have too many in all is refused."""
        count = len(self.grid({axis.key: axis.values.texts[0] for axis in self.searched}))
        if trials * count > MAX_POINTS:
            reason = f"Expected 1 to {MAX_POINTS // count:,}: a sweep has at most {MAX_POINTS:,}"
            raise refuse(f"hydra.sweeper.n_trials={trials}", f"{reason} points.")
        return count

    def point(self, texts: Mapping[str, str]) -> Point:
        words = (
            a if isinstance(a, str) else _with_value(a.word, texts[a.key]) for a in self.arguments
        )
        return Point(tuple((axis.key, texts[axis.key]) for axis in self.axes), tuple(words))

    def grid(self, fixed: Mapping[str, str] | None = None) -> list[Point]:
        """Every combination of the axes that are not `fixed`; the last varies fastest."""
        fixed = fixed or {}
        free = [axis for axis in self.axes if axis.key not in fixed]
        for axis in free:
            if isinstance(axis.values, SearchInterval):
                reason = f"A grid cannot list an interval. Use range, or search it: {_SEARCHES}."
                if axis.key in REPEATS:
                    reason = "Results are averaged over this key. List its values, or use range."
                raise refuse(axis.word, reason)
        if (count := math.prod(len(axis.values.texts) for axis in free)) > MAX_POINTS:
            reason = f"This sweep has {count:,} points, and the limit is {MAX_POINTS:,}."
            raise refuse("-m", f"{reason} Divide it, or sample it with hydra/sweeper=optuna.")
        return self._product({axis.key: axis.values.texts for axis in free}, fixed)

    def corners(self) -> list[Point]:
        """The points at the bounds of a search, which are checked before any is drawn."""
        extremes = {
            axis.key: axis.values.texts if axis.key in REPEATS else axis.extremes
            for axis in self.axes
        }
        if math.prod(map(len, extremes.values())) <= _MOST_CORNERS:
            return self._product(extremes, {})
        first = {key: texts[0] for key, texts in extremes.items()}
        one_by_one = (self._product({key: texts}, first) for key, texts in extremes.items())
        return list(dict.fromkeys(itertools.chain(*one_by_one)))

    def _product(self, free: Mapping[str, Sequence[str]], fixed: Mapping[str, str]) -> list[Point]:
        return [
            self.point({**fixed, **dict(zip(free, texts, strict=True))})
            for texts in itertools.product(*free.values())
        ]


def drawn_points(spec: HalvingSpec, space: Space) -> list[Point]:
    """The grid, or else `n_trials` settings that the seed draws, each with all its repeats."""
    axes = space.searched
    if spec.n_trials is None and not any(isinstance(a.values, SearchInterval) for a in axes):
        return space.grid()
    space.repeats(trials := spec.n_trials or _USUAL_TRIALS)
    chance = random.Random(spec.seed)
    drawn = ({axis.key: axis.values.at(chance.random()) for axis in axes} for _ in range(trials))
    return list(dict.fromkeys(point for texts in drawn for point in space.grid(texts)))


def parse_space(
    typed: Sequence[str], library: Library, params: Mapping[str, str] | None = None
) -> Space:
    """Find the swept keys among a command's arguments, and the `params` that those leave unset."""
    problems, is_for_hydra = Problems(), _FOR_THE_SWEEP.match
    taken = {word.lstrip("+~").partition("=")[0] for word in typed}
    stated = ((key, text) for key, text in (params or {}).items() if key.lstrip("+") not in taken)
    words = [*typed, *(f"{key}={text}" for key, text in stated)]
    arguments: list[str | SweepAxis] = []
    for word in itertools.filterfalse(is_for_hydra, words):
        try:
            arguments.append(_argument(word, library))
        except ValueError as error:
            problems.add(word, str(error))
    space = Space(tuple(arguments), tuple(filter(is_for_hydra, words)))
    settings = (f"{word[1:]}=" if word.startswith("~") else word for word in words)
    given = [dotted(found[0]) for found in map(assignment, settings) if found]
    swept = [axis.key for axis in space.axes]
    for axis in space.axes:
        # Recipes and callbacks add up. Any other key would silently take its last value.
        adds_up = axis.key in (EXPERIMENT, "callbacks")
        if (swept if adds_up else given).count(axis.key) > 1:
            problems.add(axis.word, f"{axis.key} is given twice. Give all its values at once.")
    problems.raise_if_any()
    return space


def _argument(word: str, library: Library) -> str | SweepAxis:
    if (found := assignment(word)) is None:
        return word  # Composing will accept it, or say what is wrong with it.
    key, text = found
    shape = shape_at(key)
    values = parse_values(text, shape, _names(key, library) if "glob(" in text else [])
    if isinstance(values, str):
        return _with_value(word, values)
    if shape.role is Role.INVOCATION:
        raise ValueError(
            f"A sweep has one {dotted(key)}. If the comma is a part of it, write \\, or put the "
            "value in inner quotes."
        )
    return SweepAxis(dotted(key), values, word)


def _with_value(word: str, text: str) -> str:
    """Replace an argument's value. A leading `+` stays, as it adds a callback."""
    return f"{word.partition('=')[0]}={text}"


def _names(key: Key, library: Library) -> list[str]:
    shape = shape_at(key)
    if library.is_group(dotted(key)):
        return library.options(dotted(key))
    return sorted(map(str, shape.choices))
