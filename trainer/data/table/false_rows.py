"""Rows that have the shape of an example, and are none."""

import re
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from trainer.data.table.cells import Table, as_mask
from trainer.data.table.numbers import NumberReader
from trainer.errors import InputError, refuse

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")


def refuse_false_rows(table: Table) -> None:
    _refuse_repeated_header(table)
    _refuse_total_row(table)


def _refuse_repeated_header(table: Table) -> None:
    """As when files are joined end to end."""
    repeats = np.ones(len(table), dtype=np.bool_)
    for column in table.columns.values():
        repeats &= as_mask(pc.equal(column.cells, column.name))
        if not repeats.any():
            return
    place = table.any_column.row_place(int(repeats.argmax()))
    raise refuse(place, "This row repeats the header. Remove it.")


def _refuse_total_row(table: Table) -> None:
    """A spreadsheet's last row is no example if it says "Total" and holds a column's sum."""
    columns = table.columns.values()
    if len(table) < 3 or not any(_TOTAL.fullmatch(column.text(-1)) for column in columns):
        return
    numbers = NumberReader(table, "auto")
    for column in columns:
        values = None
        with suppress(InputError):
            values = numbers.read(column)
        if values is not None and values[-1] and np.isclose(np.nansum(values[:-1]), values[-1]):
            raise refuse(column.place(-1), "This row is the total of the others. Remove it.")
