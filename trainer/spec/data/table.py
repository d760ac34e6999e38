"""`data=table`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.spec.base import Role, Text
from trainer.spec.data.base import BaseDataSpec

ColumnKind = Literal["number", "category"]
DecimalMark = Literal["auto", "point", "comma"]


class TableSpec(BaseDataSpec):
    """A CSV or TSV file with a header, and an example in each row."""

    type: Literal["table"] = "table"

    label: Text | None = None
    """The column to predict."""

    ignore: list[Text] = Field(default_factory=list)
    """Columns that the model must not see. Predictions carry them along."""

    columns: dict[Text, ColumnKind] = Field(default_factory=dict)
    """Kinds by column name, in place of the inferred ones: `data.columns.zip=category`."""

    decimal: Annotated[DecimalMark, Role.NEUTRAL] = "auto"
    """The decimal mark of a column such as `1,250`, whose values can be read either way."""

    normalize: bool = True
    """Standardize numeric columns by the training split. If false, they are fed as they are."""
