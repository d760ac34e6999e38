"""Yes and no as inputs."""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from trainer.data.cells import Column
from trainer.data.columns.base import EMPTY, Encoded, Encoder, Fitting, LeftOut
from trainer.data.columns.number import NumberEncoder
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.truth import is_boolean, read_truth
from trainer.signature import Block


class BooleanEncoder(Encoder):
    """The inputs of a column of ones and zeros, so that the spelling makes no difference."""

    title: ClassVar[str] = "boolean"
    type: Literal["boolean"] = "boolean"
    number: NumberEncoder

    @property
    def column(self) -> str:
        return self.number.column

    @property
    def blocks(self) -> list[Block]:
        return self.number.blocks

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        return self.number.encode(replace(column, values=read_truth(column)), reader, out)

    def show(self, inputs: Encoded) -> str:
        return "" if (value := self.number.value_of(inputs)) is None else str(value > 0.5).lower()


def suits(column: Column, fitting: Fitting) -> bool:
    return is_boolean(column)


def fit(column: Column, fitting: Fitting, declared: bool) -> BooleanEncoder | LeftOut:
    if np.isnan(values := read_truth(column)[fitting.rows]).all():
        return EMPTY
    return BooleanEncoder(number=NumberEncoder.fit(column.name, values, fitting.normalize))
