"""Finds the even step of a series' times, numbers the steps, and spells any step's time."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.cells import Column, Floats, Indices, Mask
from trainer.data.parsing.dates import DAY
from trainer.data.parsing.moments import Moments, days_of
from trainer.data.parsing.zones import offsets_at, offsets_on_the_wall
from trainer.data.saved import Saved
from trainer.errors import refuse
from trainer.schema.data.reading import DateOrder
from trainer.schema.data.series import STEP
from trainer.wording import quoted

Unit = Literal["number", "second", "wall_second", "business_day", "month"]

_MONDAY = np.datetime64("1970-01-05")
_STEPS: dict[str, tuple[Unit, int]] = {
    "year": ("month", 12),
    "quarter": ("month", 3),
    "month": ("month", 1),
    "business_day": ("business_day", 1),
    "week": ("wall_second", 7 * DAY),
    "day": ("wall_second", DAY),
    "h": ("second", 3600),
    "min": ("second", 60),
    "s": ("second", 1),
}
_WORDS = {"h": "hour", "min": "minute", "s": "second", "business_day": "business day"}
_SLACK, _STATED_SLACK = 1e-3, 0.25
"""The share of a step by which a time may be off."""
_LONGEST_WEEKEND = 4


class Clock(Saved):
    """The even steps on which a table's times lie."""

    unit: Unit
    """`second` counts the time that passes, and `wall_second` goes by the local clock."""
    step: float = Field(gt=0)
    origin: float = 0.0
    """The time of step 0, in the unit."""
    slack: float = _SLACK
    order: DateOrder = "auto"

    @classmethod
    def fit(cls, moments: Moments, groups: Indices, stated: str | float) -> Self:
        """Take the `stated` step, or else find it. `groups` numbers the series of each row."""
        order, follows = _in_order(moments, groups)
        if stated != "auto":
            options = [_stated(stated, moments.style != "number")]
        else:
            options = _likely(moments, order, follows)
        slack = _SLACK if stated == "auto" else _STATED_SLACK
        clocks = [cls(unit=u, step=step, slack=slack, order=moments.order) for u, step in options]
        even = (each for each in clocks if not each._uneven(moments, order, follows).any())
        clock = next(even, clocks[0])
        return clock.model_copy(update={"origin": float(clock.ticks(moments).min())})

    def ticks(self, moments: Moments) -> Floats:
        """Each time in the clock's unit."""
        if self.unit == "business_day":
            return np.asarray(np.busday_count(_MONDAY, days_of(moments.wall)), np.float64)
        if self.unit == "month":
            return days_of(moments.wall).astype("M8[M]").astype(np.float64)
        return moments.wall if self.unit == "wall_second" else moments.elapsed

    def steps(self, column: Column, moments: Moments, groups: Indices) -> Indices:
        """Number each row's step. Refuses a time that lies between two."""
        order, follows = _in_order(moments, groups)
        if (uneven := self._uneven(moments, order, follows)).any():
            at = int(uneven.argmax())
            before = quoted(column.text(int(order[at - 1]))) if follows[at] else "the others"
            hint = " If clocks have changed, set data.time_zone." * (self.step >= 3600)
            raise column.refuse(
                np.arange(len(order)) == order[at],
                f"is no whole number of steps after {before}: a step is {self.describe()}. "
                f"Correct or resample the times, or set data.step.{hint}",
            )
        places = (self.ticks(moments)[order] - self.origin) / self.step
        # Counted from each series' own first row, as their weeks may start on different days.
        moves = np.cumsum(np.where(follows, np.diff(places, prepend=0).round(), 0))
        first = np.flatnonzero(~follows)[np.cumsum(~follows) - 1]
        steps = np.empty(len(order), np.int64)
        steps[order] = (places[first].round() + moves - moves[first]).clip(-(2**53), 2**53)
        return steps

    def _uneven(self, moments: Moments, order: Indices, follows: Mask) -> Mask:
        moves = np.diff(self.ticks(moments)[order], prepend=0) / self.step
        uneven: Mask = follows & (np.abs(moves - moves.round()) > self.slack)
        if self.unit == "business_day":
            uneven |= ~np.is_busday(days_of(moments.wall[order]))
        return uneven

    @property
    def season(self) -> int:
        """The steps in the shortest cycle of the calendar that has several."""
        cycles = {"number": (), "business_day": (5,), "month": (12,)}
        lengths = cycles.get(self.unit, (DAY, 7 * DAY, 364 * DAY))
        counts = (length / self.step for length in lengths if length > self.step)
        return int(next((count for count in counts if count.is_integer()), 1))

    def describe(self) -> str:
        for name, (unit, length) in _STEPS.items():
            alike = unit.removeprefix("wall_") == self.unit.removeprefix("wall_")
            if alike and ((count := self.step / length).is_integer() or name == "s"):
                return f"{count:g} {_WORDS.get(name, name)}{'s' * (count != 1)}"
        return f"{self.step:.15g}"


@dataclass(frozen=True)
class Calendar:
    """Spells the times of one series' steps, as its file does."""

    clock: Clock
    moments: Moments
    rows: Indices
    """The series' own, in the order of time."""
    last_step: int
    last_tick: float

    def spell(self, steps: Indices) -> list[Any]:
        """Give numbers for numbers, and otherwise text as in ISO 8601."""
        clock, moments, last = self.clock, self.moments, self.rows[-1]
        ticks = self.last_tick + (steps - self.last_step) * clock.step
        if clock.unit == "number":
            whole = clock.step.is_integer() and self.last_tick.is_integer()
            return [round(tick) if whole else round(tick, 9) for tick in ticks.tolist()]
        offsets = np.full(len(ticks), moments.wall[last] - moments.elapsed[last])
        if clock.unit == "second":
            offsets = offsets_at(ticks, moments.zone) if moments.zone else offsets
            wall = ticks + offsets
        else:
            wall = ticks if clock.unit == "wall_second" else self._on_days(ticks.astype(np.int64))
            offsets = offsets_on_the_wall(wall, moments.zone) if moments.zone else offsets
        texts = self._texts((wall * 1e6).round().astype(np.int64).astype("M8[us]"))
        if not moments.has_offsets:
            return texts
        minutes = (offsets / 60).round().astype(np.int64).tolist()
        zones = (f"{'+-'[each < 0]}{abs(each) // 60:02}:{abs(each) % 60:02}" for each in minutes)
        return [text + zone for text, zone in zip(texts, zones, strict=True)]

    def _on_days(self, ticks: Indices) -> Floats:
        """The wall times of business days or months, on the series' own day and hour."""
        wall = self.moments.wall[self.rows]
        if self.clock.unit == "business_day":
            days = np.busday_offset(_MONDAY, ticks)
        else:
            since, left = _places_in_month(wall)
            at_end = not left.any() or (np.ptp(since) and left.max() <= _LONGEST_WEEKEND)
            months = ticks.astype("M8[M]")
            ends = (months + 1).astype("M8[D]") - 1
            days = ends if at_end else np.minimum(months.astype("M8[D]") + since.min(), ends)
        return np.asarray(days.astype(np.int64) * DAY + wall[-1] % DAY, np.float64)

    def _texts(self, times: NDArray[np.datetime64]) -> list[str]:
        clock, moments, last = self.clock, self.moments, self.moments.wall[self.rows[-1]]
        if moments.style == "quarter":
            months = times.astype("M8[M]").astype(np.int64).tolist()
            return [f"{1970 + month // 12}Q{month % 12 // 3 + 1}" for month in months]
        in_days = clock.unit in ("business_day", "month") or not clock.step % DAY
        unit: Any = "ms" if clock.step % 1 or last % 1 else "s"
        if in_days and not (last % DAY or moments.has_offsets):
            unit = "M" if moments.style == "month" else "D"
        return [text.replace("T", " ") for text in np.datetime_as_string(times, unit).tolist()]


def _in_order(moments: Moments, groups: Indices) -> tuple[Indices, Mask]:
    """The rows by series and time, and which of them follow a row of their own series."""
    order = np.lexsort((moments.elapsed, groups))
    return order, np.diff(groups[order], prepend=-1) == 0


def _stated(step: str | float, dated: bool) -> tuple[Unit, float]:
    if isinstance(step, str) != dated:
        kinds = "dates, so give a step such as 6h or day" if dated else "numbers, so give a number"
        raise refuse("data.step", f"The times are {kinds}.")
    if not (found := STEP.fullmatch(str(step))):
        return "number", float(step)
    unit, length = _STEPS[found[2]]
    return unit, length * float(found[1] or 1)


def _likely(moments: Moments, order: Indices, follows: Mask) -> list[tuple[Unit, float]]:
    """The units and steps that the times may have, the likeliest first."""

    def moves(times: NDArray[Any]) -> Floats:
        return np.asarray(np.diff(times[order], prepend=0)[follows], np.float64)

    if not (passed := moves(moments.elapsed)).any():
        raise refuse("data.time", "No series has more than one moment, so there is no step.")
    if moments.style == "number":
        return [("number", _usual(passed))]
    shown, days = moves(moments.wall), days_of(moments.wall)
    elapsed: tuple[Unit, float] = "second", _usual(passed)
    wall: tuple[Unit, float] = "wall_second", _usual(shown) if (shown > 0).any() else elapsed[1]
    drift = np.minimum(*(np.abs(moves(each)) for each in _places_in_month(moments.wall)))
    apart = shown[shown > 0]
    is_fixed = len(apart) > 3 and not np.ptp(apart)  # as every four weeks is
    if wall[1] >= 25 * DAY and drift.max() <= _LONGEST_WEEKEND and not is_fixed:
        return [("month", _usual(moves(days.astype("M8[M]").astype(np.int64)))), wall]
    is_daily = wall[1] == DAY and not (shown % DAY).any()
    if is_daily and np.is_busday(days).all() and (shown >= 3 * DAY).sum() > 1:
        return [("business_day", 1.0)]
    return [elapsed, wall] if wall[1] % DAY else [wall, elapsed]


def _usual(moves: Floats) -> float:
    """The shortest of the common moves. A stray row must not halve the step."""
    positive = moves[moves > 0]
    lengths, counts = np.unique(np.maximum(positive.round(6), 1e-6), return_counts=True)
    return float(lengths[4 * counts > counts.max()][0]) if len(positive) else 1.0


def _places_in_month(wall: Floats) -> tuple[Indices, Indices]:
    """The days since each time's month began, and those that are left of it."""
    days = days_of(wall)
    months = days.astype("M8[M]")
    return (days - months).astype(np.int64), ((months + 1) - days).astype(np.int64) - 1
