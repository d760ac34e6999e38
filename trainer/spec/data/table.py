"""`data`: what to train on."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.spec.base import PathText, Role, Seed, Spec, Text

Fraction = Annotated[float, Field(ge=0, lt=1)]
ColumnKind = Literal["number", "category"]
DecimalMark = Literal["auto", "point", "comma"]


class TableSpec(Spec):
    """A CSV or TSV file with a header, and an example in each row."""

    type: Literal["table"] = "table"

    path: Annotated[PathText | None, Role.NEUTRAL] = None
    """The file. A run knows it by content, so it may move."""

    label: Text | None = None
    """The column to predict."""

    valid: Annotated[Fraction | PathText, Role.NEUTRAL] = 0.2
    """The validation set: a fraction of the rows (0 for none), or a file."""

    test: Annotated[Fraction | PathText, Role.NEUTRAL] = 0.0
    """The test set, on which the result is scored once: a fraction of the rows, or a file."""

    split_seed: Seed = 0
    """Chooses the held-out rows. Apart from `seed`, so that runs are scored on the same rows."""

    ignore: list[Text] = Field(default_factory=list)
    """Columns that the model must not see. Predictions carry them along."""

    columns: dict[Text, ColumnKind] = Field(default_factory=dict)
    """Kinds by column name, in place of the inferred ones: `data.columns.zip=category`."""

    decimal: Annotated[DecimalMark, Role.NEUTRAL] = "auto"
    """The decimal mark of a column such as `1,250`, whose values can be read either way."""

    normalize: bool = True
    """Standardize numeric columns by the training split. If false, they are fed as they are."""


DataSpec = TableSpec
