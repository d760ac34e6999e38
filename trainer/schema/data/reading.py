"""How to read a text or a table, where the file does not show it."""

import re
from typing import Annotated, Literal
from zoneinfo import available_timezones

from pydantic import field_validator

from trainer.schema.base import Auto, Role, Spec, Text

DateOrder = Literal["auto", "day_first", "month_first"]
DecimalMark = Literal["auto", "point", "comma"]


class ReadingSpec(Spec):
    """The keys of every kind of data that may be read from a table."""

    encoding: Annotated[Text | None, Role.NEUTRAL] = None
    """The encoding of files that are not UTF-8, such as `cp1251` or `shift_jis`.

    By default UTF-16, UTF-32 and Windows-1252 are recognized.
    """

    header: Annotated[Auto | bool, Role.NEUTRAL] = "auto"
    """Whether a table has a header. Without one, its columns are `column_1`, `column_2` and so on.

    `auto` expects one, and refuses a first row that looks like data.
    """

    quotes: Annotated[Auto | bool, Role.NEUTRAL] = "auto"
    """Whether `"` encloses cells in CSV and TSV. If false, it is text, and each line is a row."""

    sheet: Annotated[Text | None, Role.NEUTRAL] = None
    """The sheet of a workbook. By default, the one whose header names the label."""

    decimal: Annotated[DecimalMark, Role.NEUTRAL] = "auto"
    """The decimal mark of a column such as `1,250`, whose values can be read either way."""

    date_order: Annotated[DateOrder, Role.NEUTRAL] = "auto"
    """How to read a column of dates such as `01/02/2024`, if none of them shows it."""

    time_zone: Annotated[Text | None, Role.NEUTRAL] = None
    """The zone of the times that state none, such as `Asia/Tokyo` or `'+09:00'`. It is needed only
    where a column has a zone in some rows or files and none in others."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "\n".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                "There is no such encoding. Some are cp1250, cp1251, latin-1, gbk and shift_jis."
            ) from None
        return name

    @field_validator("time_zone")
    @classmethod
    def _is_a_zone(cls, zone: str | None) -> str | None:
        if (
            zone
            and not re.fullmatch(r"[-+][01]\d:[0-5]\d", zone)
            and zone not in available_timezones()
        ):
            raise ValueError(
                "Give a zone such as Asia/Tokyo or UTC, or an offset such as '+09:00'."
            )
        return zone
