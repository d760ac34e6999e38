"""Reads a column's text as moments in time, and refuses what could be read two ways."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Floats, Mask, Table, as_mask
from trainer.data.parsing.numbers import NumberReader, has_value
from trainer.schema.data.reading import DateOrder, DecimalMark

DAY = 86_400

_ROWS_AT_ONCE = 2**17
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:letters]: number
    for number, name in enumerate(_MONTHS.split(), start=1)
    for letters in (3, 4, len(name))
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_NAME = rf"(?P<name>{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4})"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r"(?:\p{Zs}?(?P<half>[ap])m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_EVIDENT = [
    rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"(?P<first>\d\d?)(?:[-/]|\. ?)(?P<middle>\d\d?)(?:[-/]|\. ?){_YEAR}",
    rf"{_DAY}[- ]{_NAME}(?:-|,? ){_YEAR}",
    rf"{_NAME} {_DAY},? {_YEAR}",
]
# These are as often codes or numbers, so they are dates only where one is expected.
_IF_EXPECTED = [rf"{_YEAR}-(?P<month>\d\d)", rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)"]
SERIAL = r"^[1-5]\d{4}(?:[.,]\d+)?$"
_SERIAL_OF_1970 = 25_569  # a spreadsheet counts days from 1900
_SHORT_YEAR = rf"(?i)(?:\d\d?/\d\d?/|\d\d[-.]\d\d[-.]|\d\d?[- ]{_NAME}[- ])\d\d{_TIME}"


def _pattern(form: str) -> str:
    return f"(?i)^{_WEEKDAY}{form}{_TIME}$"


def is_date(column: Column) -> bool:
    """Whether most of the cells that are not missing are meant as dates."""
    sample = column.sample()
    like_dates = sample.matches(_SHORT_YEAR)
    for form in _EVIDENT:
        like_dates = like_dates | sample.matches(_pattern(form))
    return bool(2 * like_dates.sum() > has_value(sample).sum())


class CellReader(NumberReader):
    """Reads the numbers and the dates of one table."""

    def __init__(
        self, table: Table, decimal: DecimalMark, date_order: DateOrder, zone: str | None = None
    ) -> None:
        super().__init__(table, decimal)
        self.zone = zone
        self._date_order = date_order

    def read_dates(
        self, column: Column, usual: DateOrder = "auto", way_out: str = ""
    ) -> tuple[Floats, DateOrder]:
        """Parse seconds since 1970 in UTC, NaN if missing, and tell the order of day and month.

        `usual` is the training file's order, for a column that does not show its own.
        """
        if column.values is not None:
            return column.values, usual
        day_first, month_first = _both_readings(column.cells)
        present = has_value(column)
        if (stray := present & np.isnan(day_first) & np.isnan(month_first)).any():
            if (short := column.matches(_SHORT_YEAR)).any():
                reason = f"leaves the century open. Save the years with four digits{way_out}."
                raise column.refuse(short, reason)
            reason = f"is not a date such as 2024-12-31. Correct it or leave it empty{way_out}."
            raise column.refuse(stray, reason)
        if not (two_ways := present & (day_first != month_first)).any():
            return day_first, "auto"
        order = self._date_order
        if order == "auto" and (lead := np.isnan(month_first).sum() - np.isnan(day_first).sum()):
            order = "day_first" if lead > 0 else "month_first"
        elif order == "auto" and np.array_equal(np.isnan(day_first), np.isnan(month_first)):
            order = usual
        if order == "auto":
            raise column.refuse(
                two_ways,
                "is in a column that does not show whether the day or the month comes first. "
                "Set data.date_order=day_first or data.date_order=month_first.",
            )
        seconds = day_first if order == "day_first" else month_first
        if (other := present & np.isnan(seconds)).any():
            raise column.refuse(other, f"does not fit dates with the {order.replace('_', ' ')}.")
        return seconds, order


def _both_readings(cells: pa.StringArray) -> Floats:
    """Two rows of seconds: with the day first, and with the month first. NaN is no date."""
    readings = np.empty((2, len(cells)))
    for start in range(0, len(cells), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        encoded = cells[rows].dictionary_encode()
        seconds = np.full((2, len(encoded.dictionary)), np.nan)
        unread = np.arange(len(encoded.dictionary))
        for form in _EVIDENT + _IF_EXPECTED:
            found = pc.extract_regex(encoded.dictionary.take(unread), _pattern(form))
            if (matched := as_mask(found.is_valid())).any():
                seconds[:, unread[matched]] = _seconds(found.drop_null())
                unread = unread[~matched]
        serial = unread[as_mask(pc.match_substring_regex(encoded.dictionary.take(unread), SERIAL))]
        days = pc.replace_substring(encoded.dictionary.take(serial), ",", ".").cast(pa.float64())
        seconds[:, serial] = ((np.asarray(days) - _SERIAL_OF_1970) * DAY).round()
        readings[:, rows] = seconds[:, np.asarray(encoded.indices)]
    return readings


def _seconds(found: pa.StructArray) -> Floats:
    fields = {field.name: pc.utf8_lower(found.field(field.name)) for field in found.type}

    def number(name: str) -> Floats:
        return np.asarray(pc.utf8_lpad(fields[name], 1, "0").cast(pa.float64()))

    def says(name: str, text: str) -> Mask:
        return as_mask(pc.equal(fields[name], text))

    if "first" in fields:
        day = np.stack([number("first"), number("middle")])
        month = day[::-1]
    else:
        day = number("day") if "day" in fields else np.ones(len(found))
        names = fields["name"].to_pylist() if "name" in fields else None
        month = np.array([_MONTH_NUMBERS[name] for name in names]) if names else number("month")
    months = ((number("year") - 1970) * 12 + month - 1).astype(np.int64).astype("M8[M]")
    start, end = (edge.astype("M8[D]").astype(np.int64) for edge in (months, months + 1))

    hour, minute, second = number("hour"), number("minute"), number("second")
    sound = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    sound &= (hour <= np.where(says("half", ""), 24, 12)) & (minute < 60) & (second < 61)
    sound &= number("zone_hour") <= 14  # `16:00-17:00` is a span of time, and has no zone
    hour = np.where(says("half", ""), hour, hour % 12 + 12 * says("half", "p"))
    zone = (60 * number("zone_hour") + number("zone_minute")) * np.where(says("sign", "-"), -1, 1)
    return np.where(
        sound, (start + day - 1) * DAY + (hour * 60 + minute - zone) * 60 + second, np.nan
    )
