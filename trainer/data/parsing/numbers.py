"""Reads a column's text as numbers, and refuses what could be read two ways."""

from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import MISSING, Column, Floats, Mask, Table, as_mask
from trainer.schema.data.reading import DecimalMark

LARGEST = float(np.finfo(np.float32).max)

# Among numbers these can only mean "missing". Among words they may be categories.
_NO_NUMBER = ("-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "na", "n.a.", "none", "nil", "missing")
_MISSING = sorted(
    {form for text in MISSING + _NO_NUMBER for form in (text, text.upper(), text.title())}
)

_MINUS = "\N{MINUS SIGN}"
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"


def _grammar(decimal: str, grouping: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_SPACERS}]\d{{3}})+)"
    return rf"[-+{_MINUS}]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


_WITH_POINT = _grammar(".", ",")
_WITH_COMMA = _grammar(",", ".")
_ANY = f"(?:{_WITH_POINT}|{_WITH_COMMA})"
_UNIT = r"[\s\p{Zs}]*[\p{Sc}%][\s\p{Zs}]*"
# Meant as a number, whether or not it can be read: a column of these is no category.
_NUMBER_LIKE = (
    rf"{_ANY}|[-+{_MINUS}]?[A-Z]{{0,2}}{_UNIT}{_ANY}|{_ANY}{_UNIT}|\((?:{_UNIT})?{_ANY}\)"
    r"|(?i:[-+]?inf(?:inity)?)"
)
_WITH_WORD = rf"^(?P<number>{_ANY})\p{{Zs}}?(?P<unit>[\pL°][\pL/²³]*)$"
_WITH_UNIT = (
    rf"^(?P<sign>[-+{_MINUS}]?)(?:(?P<before>[A-Z]{{0,2}}\p{{Sc}}|%)\p{{Zs}}*)?(?P<number>{_ANY})"
    r"\p{Zs}*(?P<after>[\p{Sc}%]|[\pL°][\pL/²³]*)?$"
)
_FEW_VALUES = 12


class NumberReader:
    """Reads the columns of one table, which settle each other's decimal mark."""

    def __init__(self, table: Table, decimal: DecimalMark) -> None:
        self._table = table
        self._decimal = decimal
        self._usual: DecimalMark | None = None

    def following(self, usual: DecimalMark | None) -> Self:
        """A reader that takes the training file's mark, unless this table shows its own."""
        reader = copy(self)
        reader._usual = usual
        vars(reader).pop("file_mark", None)
        return reader

    def shown_mark(self) -> DecimalMark | None:
        """The mark for later files to follow. None if this table's numbers have none."""
        numeric = filter(self.is_numeric, self._table.columns.values())
        marked = any(column.holds(".") or column.holds(",") for column in numeric)
        return self.file_mark if marked else None

    def is_numeric(self, column: Column) -> bool:
        """Whether most of the cells that are not missing are meant as numbers."""
        sample = column.sample()
        if _read_plain(sample) is not None:
            return True
        present = int(has_value(sample).sum())
        return 2 * int(like_numbers(sample).sum()) > present or _are_measurements(sample, present)

    def read(self, column: Column, way_out: str = "") -> Floats:
        """The values, with NaN for missing ones. `way_out` ends the message for a stray word."""
        if column.values is not None:
            return column.values
        if column.ticks is not None:
            return column.ticks
        values = _read_plain(column)
        if values is None or (not column.typed and self.file_mark != "point" and column.holds(".")):
            values = self._read_formatted(column, way_out)
        if (too_large := np.abs(values) > LARGEST).any():
            raise column.refuse(
                too_large, f"is infinite, or beyond {LARGEST:.1e}. Correct it or leave it empty."
            )
        return values

    def _read_formatted(self, column: Column, way_out: str) -> Floats:
        present = has_value(column)
        point, comma = column.matches(_WITH_POINT), column.matches(_WITH_COMMA)
        if (stray := present & ~point & ~comma).any():
            raise column.refuse(
                stray, f"is not a plain, finite number. Correct it or leave it empty{way_out}."
            )
        if (point != comma).any():
            mark = "point" if point.sum() >= comma.sum() else "comma"
        elif self.file_mark != "auto":
            mark = self.file_mark
        elif (unclear := present & column.matches(".*[.,].*")).any():
            raise column.refuse(
                unclear,
                "may have a decimal mark or a thousands separator. "
                "Name the decimal mark: data.decimal=point or data.decimal=comma.",
            )
        else:
            mark = "point"
        if (other := present & ~(point if mark == "point" else comma)).any():
            raise column.refuse(other, f"does not fit a column that has a decimal {mark}.")
        grouping = "," if mark == "point" else "."
        cells = pc.replace_substring_regex(column.cells, f"[{grouping}{_SPACERS}]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-")
        return _to_floats(cells, present)

    @cached_property
    def file_mark(self) -> DecimalMark:
        """The mark for a column that does not show its own; `auto` if there is no telling."""
        if self._decimal != "auto":
            return self._decimal
        # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
        semicolons = self._table.separator == ";"
        in_doubt = semicolons or self._usual in ("comma", "auto")
        if not (in_doubt or self._table.commas_in_cells):
            return "point"
        numeric = [column for column in self._table.columns.values() if self.is_numeric(column)]
        if not (in_doubt or any(column.holds(",") for column in numeric)):
            return "point"
        shown: set[DecimalMark] = set()
        for column in numeric:
            if column.holds(",") or column.holds("."):
                bare = replace(column, cells=split_units(column.cells)[0])
                lead = bare.matches(_WITH_POINT).sum() - bare.matches(_WITH_COMMA).sum()
                if lead:
                    shown.add("point" if lead > 0 else "comma")
        if not shown and self._usual and not (semicolons and self._usual == "point"):
            return self._usual
        return shown.pop() if len(shown) == 1 else "auto"


def like_numbers(column: Column) -> Mask:
    """Which cells are meant as numbers, whether or not they can be read."""
    # The full pattern takes a millisecond to compile, for each column.
    plain = column.matches(r"-?\d+(?:\.\d+)?")
    return plain if plain.all() else column.matches(_NUMBER_LIKE)


def split_units(cells: pa.StringArray) -> tuple[pa.StringArray, pa.StringArray]:
    """Each cell without its unit, and the unit. A cell that is no number with one stays whole."""
    more = r"[^-+\d.,].*\d|\d.*[^\d.,]"
    if _only_digits(cells) or not pc.any(pc.match_substring_regex(cells, more)).as_py():
        return cells, pa.repeat("", len(cells))
    # Accountants put a negative sum in brackets.
    cells = pc.replace_substring_regex(cells, r"^\((.*\p{Sc}.*)\)$", r"-\1")
    found = pc.extract_regex(cells, _WITH_UNIT)
    sign, before, number, after = found.flatten()
    bare, units = (
        pc.binary_join_element_wise(*two, "") for two in ((sign, number), (before, after))
    )
    return pc.coalesce(bare, cells), units.fill_null("")


def _only_digits(cells: pa.StringArray) -> bool:
    """Whether every cell is plain digits, so that none is missing or has a unit."""
    return bool(pc.all(pc.ascii_is_decimal(cells), skip_nulls=False).as_py())


def _read_plain(column: Column) -> Floats | None:
    """Parse numbers as programs write them, which is fast. None if there are others."""
    try:
        if _only_digits(column.cells):
            return np.array(column.cells.cast(pa.float64()).to_numpy())
        _to_floats(column.cells[:32], has_value(column, 32))  # a long cast fails slowly
        return _to_floats(column.cells, has_value(column))
    except pa.ArrowInvalid:
        return None


def _are_measurements(column: Column, present: int) -> bool:
    """Whether most cells are like `39.1 mm`. A few values, such as `36 months`, are categories."""
    parts = pc.extract_regex(column.cells, _WITH_WORD).drop_null()
    if 2 * len(parts) <= present:
        return False
    commonest_unit = pc.max(parts.field("unit").value_counts().field("counts")).as_py()
    return bool(2 * commonest_unit > present and len(parts.field("number").unique()) > _FEW_VALUES)


def has_value(column: Column, rows: int | None = None) -> Mask:
    """Which cells are not missing, by the longer list of spellings for numbers and dates."""
    return ~as_mask(pc.is_in(column.cells[:rows], _missing_texts()))


@cache
def _missing_texts() -> pa.StringArray:
    return pa.array(_MISSING)


def _to_floats(cells: pa.StringArray, present: Mask) -> Floats:
    if not present.all():
        cells = pc.if_else(pa.array(present), cells, "nan")
    # Adding zero turns -0 into 0, which is how a spreadsheet would save it.
    return np.asarray(cells.cast(pa.float64()).to_numpy(), dtype=np.float64) + 0.0
