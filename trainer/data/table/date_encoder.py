"""A date as numbers: the moment itself, and its place in the year, month, week and day."""

from dataclasses import replace
from typing import Literal, Self

import numpy as np

from trainer.data.saved import Saved
from trainer.data.table.cells import Column, Floats
from trainer.data.table.dates import DAY, CellReader
from trainer.data.table.encoders import Inputs, NumberEncoder
from trainer.data.table.zones import Zones, on_training_clock
from trainer.schema.data.table import DateOrder

Cycle = Literal["year", "month", "week", "day"]
_CYCLE_DAYS: dict[Cycle, int] = {"year": 365, "month": 30, "week": 7, "day": 1}
_FEWEST_ROUNDS = 2


class DateEncoder(Saved):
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
    def width(self) -> int:
        return self.trend + self.moment.flags_missing + len(self.cycles)

    def read(self, column: Column, reader: CellReader) -> Floats:
        seconds, _ = reader.read_dates(column, self.order)
        if self.zones is None or column.values is not None:
            return seconds
        return on_training_clock(column, seconds, self.zones, reader.zone)

    def encode(self, column: Column, reader: CellReader, out: Inputs) -> str | None:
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
