"""`data=table`."""

import re
from typing import Annotated, Literal, Self
from zoneinfo import available_timezones

from pydantic import Field, field_validator, model_validator

from trainer.schema.base import Natural, Role, Text
from trainer.schema.data.base import BaseDataSpec
from trainer.schema.data.reading import ReadingSpec

ColumnKind = Literal[
    "number", "category", "boolean", "date", "duration", "vector", "text", "identifier"
]
DateOrder = Literal["auto", "day_first", "month_first"]
DecimalMark = Literal["auto", "point", "comma"]


class TableSpec(ReadingSpec, BaseDataSpec):
    """An example in each row: CSV, TSV, JSON Lines, Parquet or xlsx, or a pattern of such files."""

    type: Literal["table"] = "table"

    label: Text | Annotated[list[Text], Field(min_length=2)] | None = None
    """The column to predict. For multilabel it may be a list, with a yes or no in each column."""

    ignore: list[Text] = Field(default_factory=list)
    """Columns that the model must not see. Predictions carry them along."""

    columns: dict[Text, ColumnKind] = Field(default_factory=dict)
    """Kinds by column name, in place of the inferred ones: `data.columns.zip=category`."""

    decimal: Annotated[DecimalMark, Role.NEUTRAL] = "auto"
    """The decimal mark of a column such as `1,250`, whose values can be read either way."""

    date_order: Annotated[DateOrder, Role.NEUTRAL] = "auto"
    """How to read a column of dates such as `01/02/2024`, if none of them shows it."""

    time_zone: Annotated[Text | None, Role.NEUTRAL] = None
    """The zone of the times that state none, such as `Asia/Tokyo` or `'+09:00'`. It is needed only
    where a column has a zone in some rows or files and none in others."""

    missing: Annotated[list[Text], Role.NEUTRAL] = Field(default_factory=list)
    """More ways in which the table spells a missing cell, in any column: `[unknown, -9999]`."""

    group: Text | None = None
    """A column such as a patient's number: rows with one value stay in one split."""

    time: Text | None = None
    """A column of dates or numbers: the latest rows are the test set, after the validation set."""

    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Cut the rows outside the test set into this many folds, in place of `valid`."""

    fold: Natural = 0
    """The fold to validate on, from 0. Sweep over all of them: `-m data.fold=0,1,2,3,4`."""

    normalize: bool = True
    """Standardize numeric columns by the training split. If false, they are fed as they are,
    in the file's order."""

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

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.folds is None and self.fold:
            raise ValueError("data.fold needs the number of folds. Set data.folds=5, for example.")
        if self.folds and self.fold >= self.folds:
            raise ValueError(
                f"There is no data.fold={self.fold}: the folds go from 0 to {self.folds - 1}."
            )
        if self.folds and self.valid != BaseDataSpec.model_fields["valid"].default:
            raise ValueError("With data.folds, a fold is the validation set. Leave out data.valid.")
        if self.group and self.time:
            raise ValueError("Rows are split by data.group or by data.time. Give one of the two.")
        held_out = any(isinstance(part, float) and part for part in (self.valid, self.test))
        if (self.group or self.time) and not held_out:
            key = "data.group" if self.group else "data.time"
            raise ValueError(f"{key} needs a fraction in data.valid or data.test.")
        return self
