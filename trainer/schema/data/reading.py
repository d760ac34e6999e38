"""How to read a text or a table, where the file does not show it."""

from typing import Annotated

from pydantic import field_validator

from trainer.schema.base import Auto, Role, Spec, Text


class ReadingSpec(Spec):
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
