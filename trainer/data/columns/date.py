"""A date as numbers: the moment itself, and its place in the year, month, week and day."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np

from trainer.data.cells import Column, Floats
from trainer.data.columns.base import (
    BEYOND_TRAINING,
    EMPTY,
    Encoded,
    Encoder,
    Fitting,
    LeftOut,
    way_out,
)
from trainer.data.columns.number import NumberEncoder
from trainer.data.parsing.dates import DAY, CellReader, is_date
from trainer.data.parsing.durations import is_duration
from trainer.data.parsing.times import read_times
from trainer.data.parsing.zones import Zones, on_training_clock, stated_zones
from trainer.schema.data.reading import DateOrder
from trainer.signature import Block

Cycle = Literal["year", "month", "week", "day"]
_CYCLE_DAYS: dict[Cycle, int] = {"year": 365, "month": 30, "week": 7, "day": 1}
_FEWEST_ROUNDS = 2
_MINUTES_A_DAY = 1440


class DateEncoder(Encoder):
    """The standardized moment, its flag for "missing", and its place in each cycle."""

    title: ClassVar[str] = "date"
    type: Literal["date"] = "date"
    moment: NumberEncoder
    """Of the days since 1970. Its flag for "missing" serves the cycles too."""
    trend: bool = True
    """Whether the moment itself is an input. Its flag is one in any case."""
    cycles: list[tuple[Cycle, NumberEncoder]]
    """Those that vary in training."""
    order: DateOrder
    """Of day and month in the training file; `auto` if its dates did not depend on one."""
    zones: Zones | None = None
    """None reads a time that has no zone as UTC, whatever training had."""

    @classmethod
    def fit(cls, column: str, seconds: Floats, order: DateOrder, zones: Zones, trend: bool) -> Self:
        known = seconds[~np.isnan(seconds)]
        # Until a cycle has repeated, the place in it is the trend by another name.
        longest = np.inf if trend else np.ptp(known) / DAY / _FEWEST_ROUNDS
        cycles = [
            (cycle, NumberEncoder.fit(column, places, normalize=True))
            for cycle, days in _CYCLE_DAYS.items()
            if days <= longest and np.ptp(places := _place_in(cycle, known))
        ]
        moment = NumberEncoder.fit(column, seconds / DAY, normalize=True)
        return cls(moment=moment, trend=trend, cycles=cycles, order=order, zones=zones)

    @property
    def column(self) -> str:
        return self.moment.column

    @property
    def blocks(self) -> list[Block]:
        moment = self.moment.blocks[0 if self.trend else 1 :]
        return [*moment, *[Block("number", 1)] * len(self.cycles)]

    def read(self, column: Column, reader: CellReader) -> Floats:
        seconds, _ = reader.read_dates(column, self.order)
        if self.zones is None or column.values is not None:
            return seconds
        return on_training_clock(column, seconds, self.zones, reader.zone)

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        seconds = self.read(column, reader)
        first = self.width - len(self.cycles)
        remarks = [
            encoder.encode(replace(column, values=_place_in(cycle, seconds)), reader, out[at:][:1])
            for at, (cycle, encoder) in enumerate(self.cycles, start=first)
        ]
        if self.trend:
            return self.moment.encode(replace(column, values=seconds / DAY), reader, out[:first])
        out[:first] = np.isnan(seconds)
        return None if first else next(filter(None, remarks), None)

    def show(self, inputs: Encoded) -> str:
        if not self.trend:
            places = zip(self.cycles, inputs[-len(self.cycles) :].tolist(), strict=True)
            return ", ".join(
                f"{each.restored(at):.3g} of the {name}" for (name, each), at in places
            )
        days = self.moment.value_of(inputs)
        # To the nearest minute: float32 holds no more.
        return "" if days is None else str(np.datetime64(round(days * _MINUTES_A_DAY), "m"))

    def detail(self) -> str:
        cycles = ", ".join(cycle for cycle, _ in self.cycles)
        return "" if self.trend else f" (place in the {cycles})"


def suits(column: Column, fitting: Fitting) -> bool:
    return is_date(column) or (column is fitting.time and not is_duration(column))


def fit(column: Column, fitting: Fitting, declared: bool) -> DateEncoder | LeftOut:
    seconds, order = fitting.reader.read_dates(column, way_out=way_out(column))
    zones = stated_zones(column)
    seconds = on_training_clock(column, seconds, zones, fitting.reader.zone)[fitting.rows]
    if np.isnan(seconds).all():
        return EMPTY
    encoder = DateEncoder.fit(column.name, seconds, order, zones, not _is_time(fitting, seconds))
    return encoder if encoder.trend or encoder.cycles else LeftOut(BEYOND_TRAINING)


def _is_time(fitting: Fitting, seconds: Floats) -> bool:
    """Whether these dates are `data.time`, or keep step with it, as a delivery's date does."""
    if fitting.time is None:
        return False
    known = ~np.isnan(seconds)
    times = read_times(fitting.time, fitting.reader)[fitting.rows]
    ranks = [np.searchsorted(np.sort(each[known]), each[known]) for each in (seconds, times)]
    return bool(np.var(ranks[0] - ranks[1]) <= 0.1 * np.var(ranks[1]))


def _place_in(cycle: Cycle, seconds: Floats) -> Floats:
    """Whole days since the year, the month or the week began, or hours since the day did."""
    if cycle == "day":
        return seconds % DAY / 3600
    days = seconds // DAY
    if cycle == "week":
        return (days + 3) % 7  # 1970 began on a Thursday
    dates = np.nan_to_num(days).astype(np.int64).astype("M8[D]")
    start = dates.astype("M8[Y]" if cycle == "year" else "M8[M]").astype("M8[D]")
    return days - start.astype(np.int64)
