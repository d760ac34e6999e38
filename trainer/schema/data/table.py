"""`data=table`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Role, Text
from trainer.schema.data.base import BaseDataSpec
from trainer.schema.data.reading import ReadingSpec

ColumnKind = Literal[
    "number", "category", "boolean", "date", "duration", "vector", "text", "identifier"
]


class TableSpec(ReadingSpec, BaseDataSpec):
    """An example in each row: CSV, TSV, JSON Lines, Parquet or xlsx, or a pattern of such files."""

    type: Literal["table"] = "table"

    label: Text | Annotated[list[Text], Field(min_length=2)] | None = None
    """The column to predict. For multilabel it may be a list, with a yes or no in each column."""

    ignore: list[Text] = Field(default_factory=list)
    """Columns that the model must not see. Predictions carry them along."""

    columns: dict[Text, ColumnKind] = Field(default_factory=dict)
    """Kinds by column name, in place of the inferred ones: `data.columns.zip=category`."""

    missing: Annotated[list[Text], Role.NEUTRAL] = Field(default_factory=list)
    """More ways in which the table spells a missing cell, in any column: `[unknown, -9999]`."""

    normalize: bool = True
    """Standardize numeric columns by the training split. If false, they are fed as they are,
    in the file's order."""
