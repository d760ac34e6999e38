"""Parses the column that `data.time` names, whether it holds dates, durations or numbers."""

from trainer.data.cells import Column, Floats
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.durations import is_duration
from trainer.data.parsing.units import fit_notation, read_numbers
from trainer.data.parsing.zones import on_training_clock, stated_zones


def read_times(column: Column, reader: CellReader) -> Floats:
    """The numbers by which `data.time` orders the rows."""
    if reader.is_numeric(column) or is_duration(column):
        return read_numbers(column, reader, fit_notation(column, reader))
    seconds, _ = reader.read_dates(column)
    if reader.zone is None:
        return seconds
    return on_training_clock(column, seconds, stated_zones(column), reader.zone)
