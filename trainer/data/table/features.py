"""A table's input columns: which are used, and as what."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.data.saved import Saved
from trainer.data.table.cells import Column, Table
from trainer.data.table.date_encoder import DateEncoder
from trainer.data.table.encoders import CategoryEncoder, NumberEncoder
from trainer.data.table.truth import BooleanEncoder
from trainer.data.table.vectors import VectorEncoder
from trainer.data.table.words import WordsEncoder
from trainer.errors import did_you_mean, refuse
from trainer.schema.data.table import DecimalMark
from trainer.signature import Block, TableInputs
from trainer.wording import counted, listing

ColumnEncoder = Annotated[
    NumberEncoder | CategoryEncoder | WordsEncoder | BooleanEncoder | DateEncoder | VectorEncoder,
    Field(discriminator="type"),
]

_KINDS = {
    "number": "numeric",
    "category": "categorical",
    "boolean": "boolean",
    "date": "date",
    "vector": "vector",
    "words": "text",
}


class TableFeatures(Saved):
    type: Literal["table"] = "table"
    encoders: list[ColumnEncoder] = Field(min_length=1)
    """In the order of the inputs."""
    unused: list[str]
    """The training file's other columns, the label aside."""
    identifiers: list[str] = Field(default_factory=list)
    """Those of the unused that name a row or a group."""
    decimal: DecimalMark | None = None
    """The training file's mark, for later files that do not show theirs."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(encoder.width for encoder in self.encoders),)

    @property
    def names(self) -> list[str]:
        return [encoder.column for encoder in self.encoders]

    @property
    def inputs(self) -> TableInputs:
        return TableInputs(tuple(block for encoder in self.encoders for block in _blocks(encoder)))

    def spans(self) -> Iterator[tuple[ColumnEncoder, slice]]:
        """Each encoder, and where its inputs lie in a row."""
        start = 0
        for encoder in self.encoders:
            yield encoder, slice(start, start + encoder.width)
            start += encoder.width

    def describe(self) -> list[str]:
        """Lines for the plan: the columns by kind."""
        groups: dict[str, list[str]] = {kind: [] for kind in _KINDS.values()}
        for encoder in self.encoders:
            groups[_KINDS[encoder.type]].append(encoder.column + _detail(encoder))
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


def _detail(encoder: ColumnEncoder) -> str:
    match encoder:
        case CategoryEncoder():
            return f" ({len(encoder.categories)})"
        case VectorEncoder():
            return f" ({len(encoder.elements)})"
        case NumberEncoder() if encoder.notation:
            return f" ({encoder.notation.symbol})"
        case DateEncoder() if not encoder.trend:
            return f" (place in the {', '.join(cycle for cycle, _ in encoder.cycles)})"
    return ""


def _blocks(encoder: ColumnEncoder) -> list[Block]:
    match encoder:
        case NumberEncoder():
            return [Block("number", 1), *[Block("flag", 1)] * encoder.flags_missing]
        case CategoryEncoder():
            return [Block("category", encoder.width)]
        case WordsEncoder():
            return [Block("words", encoder.width)]
        case BooleanEncoder():
            return _blocks(encoder.number)
        case DateEncoder():
            moment = _blocks(encoder.moment)[0 if encoder.trend else 1 :]
            return [*moment, *[Block("number", 1)] * len(encoder.cycles)]
        case VectorEncoder():
            numbers = Block("number", len(encoder.elements))
            return [numbers, *[Block("flag", 1)] * encoder.flags_missing]
