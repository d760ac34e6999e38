"""Keeps times with a zone and times without one from being taken for each other."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Floats, Mask
from trainer.data.parsing.dates import DAY

Zones = Literal["none", "utc", "offsets"]
"""What a column's times state: no zone, UTC alone, or offsets from it."""

_WAY_OUT = "Name the zone of the times that state none: data.time_zone=Asia/Tokyo, +09:00 or UTC."


def stated_zones(column: Column) -> Zones:
    """Tell what the column's times say of their zone."""
    zoned, shifted = _zoned(column)
    return "offsets" if shifted.any() else "utc" if zoned.any() else "none"


def on_training_clock(column: Column, seconds: Floats, trained: Zones, zone: str | None) -> Floats:
    """`seconds` as training counted them: in UTC if its times had a zone, else by their own clock.

    `zone` is that of the times that state none.
    """
    zoned, shifted = _zoned(column)
    unlike = ~np.isnan(seconds) & (zoned if trained == "none" else ~zoned)
    if not unlike.any():
        return seconds
    if zone is None:
        # Many programs write a mere date as midnight in UTC.
        if not (trained == "offsets" or shifted.any() or (seconds[unlike] % DAY).any()):
            return seconds
        if trained == "none":
            raise column.refuse(unlike, f"has a zone, and the training times had none. {_WAY_OUT}")
        raise column.refuse(unlike, f"has no zone, and training times had one. {_WAY_OUT}")
    seconds = seconds.copy()
    if trained == "none":
        seconds[unlike] += offsets_at(seconds[unlike], zone)
    else:
        seconds[unlike] -= offsets_on_the_wall(seconds[unlike], zone)
    return seconds


def offsets_at(elapsed: Floats, zone: str) -> Floats:
    """The seconds by which the zone's clocks are ahead of UTC at these times."""
    whole = elapsed.astype(np.int64)
    local = pc.local_timestamp(pa.array(whole, pa.timestamp("s", zone)))
    return np.asarray(np.asarray(local.cast(pa.int64())) - whole, np.float64)


def offsets_on_the_wall(wall: Floats, zone: str, ambiguous: str = "earliest") -> Floats:
    """As `offsets_at`, for times by the zone's own clock."""
    whole = wall.astype(np.int64)
    clock = pa.array(whole, pa.timestamp("s"))
    utc = pc.assume_timezone(clock, zone, ambiguous=ambiguous, nonexistent="latest")
    return np.asarray(whole - np.asarray(utc.cast(pa.int64())), np.float64)


def _zoned(column: Column) -> tuple[Mask, Mask]:
    """The cells that state a zone, and those of them whose zone is not UTC."""
    offset = column.matches(r".*\d:\d\d[^-+]*[-+]\d\d:?(?:\d\d)?")
    return offset | column.matches(r"(?i).*(?:z|utc|gmt)"), offset & ~column.matches(r".*[-+][0:]+")
