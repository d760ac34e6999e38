"""What is saved of a dataset whose examples are mappings."""

from typing import Annotated, Literal, Self

import pydantic

from trainer.data.columns.base import Features, Shown
from trainer.data.saved import Saved
from trainer.data.sources import Arrays
from trainer.schema.data import DataSpec
from trainer.signature import ArrayInputs, Field, SeveralInputs
from trainer.wording import printable

_MOST_SHOWN = 8


class SavedField(Saved):
    shape: list[Annotated[int, pydantic.Field(ge=0)]]
    dtype: Literal[
        "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
    ]


class FieldsFeatures(Features):
    """Named arrays, which are fed as they are."""

    type: Literal["fields"] = "fields"
    arrays: dict[str, SavedField] = pydantic.Field(min_length=1)
    label_name: str | None
    weight_name: str | None

    @property
    def inputs(self) -> ArrayInputs | SeveralInputs:
        first, *others = self.fields.values()
        return SeveralInputs() if others else ArrayInputs(first.shape, first.dtype)

    @property
    def fields(self) -> dict[str, Field]:
        return {name: Field(tuple(each.shape), each.dtype) for name, each in self.arrays.items()}

    @property
    def target_field(self) -> str:
        return self.label_name or super().target_field

    @property
    def weight_field(self) -> str:
        return self.weight_name or super().weight_field

    @property
    def file_type(self) -> str:
        return "arrays"

    def describe(self) -> list[str]:
        kinds = (f"{printable(name)} ({each.dtype})" for name, each in self.arrays.items())
        return [f"fields: {', '.join(kinds)}"]

    def show(self, examples: Arrays) -> Shown:
        return [
            (name, [", ".join(f"{x:.6g}" for x in a.flat[:_MOST_SHOWN]) for a in examples[name]])
            for name in self.arrays
        ]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        return self
