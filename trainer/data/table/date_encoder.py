"""A date as numbers: the moment itself, and its place in the year, month, week and day."""

from dataclasses import replace
from typing import Literal, Self

import numpy as np

from trainer.data.saved import Saved
from trainer.data.table.cells import Column, Floats
from trainer.data.table.dates import DAY, CellReader
from trainer.data.table.encoders import Inputs, NumberEncoder
from trainer.spec.data.table import DateOrder

Cycle = Literal["year", "month", "week", "day"]
_CYCLES: tuple[Cycle, ...] = ("year", "month", "week", "day")


class DateEncoder(Saved):
    type: Literal["date"] = "date"
    moment: NumberEncoder
    """Of the days since 1970. Its flag for "missing" serves the cycles too."""
    cycles: list[tuple[Cycle, NumberEncoder]]
    """Those that vary in training."""
    order: DateOrder
    """Of day and month in the training file; `auto` if its dates did not depend on one."""

    @classmethod
    def fit(cls, column: str, seconds: Floats, order: DateOrder) -> Self:
        known = seconds[~np.isnan(seconds)]
        cycles = [
            (cycle, NumberEncoder.fit(column, places, normalize=True))
            for cycle in _CYCLES
            if np.ptp(places := _place_in(cycle, known))
        ]
        moment = NumberEncoder.fit(column, seconds / DAY, normalize=True)
        return cls(moment=moment, cycles=cycles, order=order)

    @property
    def column(self) -> str:
        return self.moment.column

    @property
    def width(self) -> int:
        return self.moment.width + len(self.cycles)

    def encode(self, column: Column, reader: CellReader, out: Inputs) -> str | None:
        seconds, _ = reader.read_dates(column, self.order)
        for at, (cycle, encoder) in enumerate(self.cycles, start=self.moment.width):
            encoder.encode(replace(column, values=_place_in(cycle, seconds)), reader, out[at:][:1])
        days = replace(column, values=seconds / DAY)
        return self.moment.encode(days, reader, out[: self.moment.width])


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
