"""`data=table`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Conflict, Count, Role, RunFacts, Text
from trainer.schema.data.base import BaseDataSpec
from trainer.schema.data.reading import ReadingSpec

ColumnKind = Literal[
    "number",
    "category",
    "embedding",
    "boolean",
    "date",
    "duration",
    "vector",
    "image",
    "text",
    "identifier",
]


class TableSpec(ReadingSpec, BaseDataSpec):
    """An example in each row: CSV, TSV, JSON Lines, Parquet or xlsx, or a pattern of such files."""

    type: Literal["table"] = "table"

    label: Text | Annotated[list[Text], Field(min_length=2)] | None = None
    """The column to predict, or a list: of yes and no for multilabel, or of any kinds for multi."""

    ignore: list[Text] = Field(default_factory=list)
    """Columns that the model must not see. Predictions carry them along."""

    columns: dict[Text, ColumnKind] = Field(default_factory=dict)
    """Kinds by column name, in place of the inferred ones: `data.columns.zip=category`."""

    image_size: Annotated[Count, Field(ge=4, le=256)] | Auto = "auto"
    """The side that the pictures of `image` columns are resized to. `auto` is at most 64."""

    missing: Annotated[list[Text], Role.NEUTRAL] = Field(default_factory=list)
    """More ways in which the table spells a missing cell, in any column: `[unknown, -9999]`."""

    normalize: bool = True
    """Standardize numeric columns by the training split. If false, they are fed as they are,
    in the file's order."""

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if self.image_size != "auto" and "image" not in self.columns.values():
            reason = "No column holds pictures. Declare one: data.columns.NAME=image."
            yield Conflict("data.image_size", reason, ("data.columns",))
