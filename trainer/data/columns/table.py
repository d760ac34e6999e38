"""A table's input columns: which are used, and as what."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from trainer.data.cells import Column, Table
from trainer.data.columns.base import Encoder, Features, Shown
from trainer.data.columns.kinds import AnyEncoder
from trainer.data.sources import Arrays
from trainer.data.spelling import name_key
from trainer.errors import did_you_mean, refuse
from trainer.schema.data import DataSpec, TableSpec
from trainer.schema.data.reading import DecimalMark
from trainer.signature import INPUTS, TableInputs
from trainer.wording import counted, listing

_MOST_SHOWN = 64


class TableFeatures(Features):
    """An encoder for each input column. Their inputs lie side by side in one row of float32."""

    type: Literal["table"] = "table"
    encoders: list[Annotated[AnyEncoder, Field(discriminator="type")]] = Field(min_length=1)
    """In the order of the inputs."""
    unused: list[str]
    """The training file's other columns, the label aside."""
    identifiers: list[str] = Field(default_factory=list)
    """Those of the unused that name a row or a group."""
    decimal: DecimalMark | None = None
    """The training file's mark, for later files that do not show theirs."""
    compared: dict[str, str] = Field(default_factory=dict)
    """If copies stay in one split: the columns in which they are equal, each with its type."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(encoder.width for encoder in self.encoders),)

    @property
    def names(self) -> list[str]:
        return [encoder.column for encoder in self.encoders]

    @property
    def inputs(self) -> TableInputs:
        return TableInputs(tuple(block for encoder in self.encoders for block in encoder.blocks))

    def spans(self) -> Iterator[tuple[Encoder, slice]]:
        """Each encoder, and where its inputs lie in a row."""
        start = 0
        for encoder in self.encoders:
            yield encoder, slice(start, start + encoder.width)
            start += encoder.width

    def describe(self) -> list[str]:
        """Lines for the plan: the columns by kind."""
        groups: dict[str, list[str]] = {kind.title: [] for kind in get_args(AnyEncoder)}
        for encoder in self.encoders:
            groups[encoder.title].append(encoder.column + encoder.detail())
        groups["identifier"] = self.identifiers
        groups["unused"] = [name for name in self.unused if name not in self.identifiers]
        return [
            f"{counted(len(names), f'{kind} column')}: {listing(names, most=20)}"
            for kind, names in groups.items()
            if names
        ]

    def locate(self, table: Table) -> list[Column]:
        """Each encoder's column in this table, which may order and spell them otherwise."""
        known = {*self.names, *self.unused}
        found, absent = [], []
        for name in self.names:
            column = table.find(name)
            if column is None or (column.name != name and column.name in known):
                absent.append(name)
            else:
                found.append(column)
        if absent:
            spare = set(table.columns) - known - {column.name for column in found}
            raise refuse(
                str(table.path),
                f"The model needs columns that the file lacks: {listing(absent)}."
                f"{did_you_mean(absent[0], sorted(spare))}"
                f"\nIts columns: {listing(list(table.columns), most=30)}",
            )
        return found

    def show(self, examples: Arrays) -> Shown:
        return [
            (encoder.column, [encoder.show(row[span]) for row in examples[INPUTS]])
            for encoder, span in islice(self.spans(), _MOST_SHOWN)
        ]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        assert isinstance(spec, TableSpec)
        old: dict[str, Encoder] = {
            name_key(encoder.column): encoder for encoder in earlier.encoders
        }
        declared = set(map(name_key, spec.columns))
        encoders = []
        for new in self.encoders:
            kept = old.get(key := name_key(new.column), new)
            if kept.type == new.type:
                kept = kept.extended_by(new)
            elif key in declared:
                kept = new
            encoders.append(kept.model_copy(update={"column": new.column}))
        return self.model_copy(update={"encoders": encoders})

    def differences(self, earlier: Self) -> Iterator[str]:
        then, here = ({e.identity(): e.column for e in each.encoders} for each in (earlier, self))
        if gone := [column for identity, column in then.items() if identity not in here]:
            yield f"It read columns that are absent here, or read otherwise: {listing(gone)}."
        if added := [name for key, name in here.items() if key not in then and name not in gone]:
            yield f"It has no weights for these columns: {listing(added)}."

    def column_names(self) -> list[Hashable]:
        names: list[Hashable] = []
        for encoder in self.encoders:
            identity = encoder.identity()
            names += [(identity, name) for name in encoder.input_names()]
        return names
