"""The contracts of a column's encoder, of an example's inputs, and of its label."""

import hashlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Column, Indices, Mask, evenly
from trainer.data.examples import LabelCells
from trainer.data.parsing.categories import count_values, declaring
from trainer.data.parsing.dates import CellReader
from trainer.data.saved import Saved
from trainer.data.sources import Arrays, Source
from trainer.data.spelling import name_key
from trainer.schema.data import DataSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, TARGET, WEIGHT, Block, Field, Inputs, Target
from trainer.wording import counted, quoted

Encoded = NDArray[np.float32]
Shown = list[tuple[str, list[str]]]
"""Columns for a person to read, each with its name and a cell for each example."""

_ROWS_COUNTED = 100_000


class Encoder(Saved):
    """Turns one column of a table into some of the model's inputs.

    A kind of value is a module with such a class, and with `suits` and `fit` for `kinds.py`.
    """

    title: ClassVar[str]
    """What the plan calls such a column."""

    if TYPE_CHECKING:  # fields of most subclasses

        @property
        def type(self) -> str: ...
        @property
        def column(self) -> str: ...

    @property
    @abstractmethod
    def blocks(self) -> list[Block]:
        """What its inputs are, in order."""

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    @abstractmethod
    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        """Fill `out`, which has a row per input. Returns what the user should hear of it."""

    @abstractmethod
    def show(self, inputs: Encoded) -> str:
        """The cell that one example's inputs stand for."""

    def read(self, column: Column, reader: CellReader) -> NDArray[Any] | None:
        """Parse the whole column for `Column.values`, if a block cannot be parsed alone."""
        return None

    def mismatch(self, column: Column, reader: CellReader, series: bool) -> str | None:
        """How a later file's column is unlike the training rows', if it is."""
        return None

    def detail(self) -> str:
        """What the plan adds to the column's name."""
        return ""

    def leak_views(self, inputs: Encoded) -> list[NDArray[Any]]:
        """Numbers by which to sort rows, to see whether the column gives the label away."""
        return list(inputs.T[:2])  # the value, and whether it is missing

    def extended_by(self, new: Self) -> Self:
        """The encoder of a warm start, given this earlier one and one fitted to the new data."""
        return self

    def identity(self) -> Hashable:
        """Equal for two runs' encoders if inputs of one name mean the same in both."""
        settings = self.model_dump_json(exclude={"column"}).encode()
        return name_key(self.column), hashlib.sha256(settings).digest()

    def input_names(self) -> list[Hashable]:
        return list(range(self.width))


@dataclass(frozen=True)
class LeftOut:
    """The verdict on a column that gets no encoder."""

    reason: str | None
    """None if the user asked for it."""
    identifier: bool = False


EMPTY = LeftOut("it is empty in the training rows")
BEYOND_TRAINING = "under data.time, its later values lie beyond all that training sees"


@dataclass
class Fitting:
    """What the encoders of one table are fitted to."""

    reader: CellReader
    rows: Indices
    """The training rows."""
    normalize: bool
    time: Column | None = None
    """The column by which later rows are held out."""
    image_size: int | None = None
    """The side of an `image` column's pictures. None goes by the pictures."""
    remarks: list[str] = field(default_factory=list)
    embeds: bool = False
    """Whether a column may be an `embedding` without being declared one."""
    embedded: list[Column | None] = field(default_factory=list)
    """The columns that were embeddings in the source of a warm start."""
    _counted: tuple[Column, Counter[str]] | None = None

    @cached_property
    def sample(self) -> Indices:
        return evenly(self.rows, _ROWS_COUNTED)

    def value_counts(self, column: Column) -> Counter[str]:
        """How often each text occurs in `sample`."""
        if self._counted is None or self._counted[0] is not column:
            self._counted = column, count_values(column, self.sample)
        return self._counted[1]


def way_out(column: Column) -> str:
    """Ends the refusal of a cell that does not fit its column's kind."""
    return f", or list it in data.missing, or {declaring(column, 'category')}"


def remark(column: Column, rows: NDArray[np.intp], what: str) -> str:
    """A notice on some of a column's cells."""
    return (
        f"{column.path.name}, column {quoted(column.name)}: {counted(len(rows), 'value')} {what} "
        f"(first {quoted(column.text(int(rows[0])))}, {column.where(int(rows[0]))})."
    )


class Features(Saved):
    """All that was fitted to the inputs of one kind of data."""

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """The inputs as a model sees them."""

    @property
    def fields(self) -> dict[str, Field]:
        """The inputs as a batch holds them."""
        return {INPUTS: Field(self.inputs.shape, self.inputs.dtype)}

    @property
    def target_field(self) -> str:
        return TARGET

    @property
    def weight_field(self) -> str:
        return WEIGHT

    @property
    def file_type(self) -> str | None:
        """The `data.type` whose keys apply to a later file, if it is not the features' own."""
        return None

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines for the plan."""

    def show(self, examples: Arrays) -> Shown:
        """Turn encoded examples back into text."""
        return []

    @abstractmethod
    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        """These features, with all that a warm start can take over from `earlier`."""

    def differences(self, earlier: Self) -> Iterator[str]:
        """Sentences on why weights that were trained on `earlier` do not suit these."""
        scaling = {"mean", "scale", "deviation"}
        if self.model_dump(include=scaling) != earlier.model_dump(include=scaling):
            yield "Its inputs had other channels, or another data.normalize."

    def column_names(self) -> list[Hashable]:
        """For a table, a name for each input. Equal names in two runs mean the same."""
        return []

    def token_names(self) -> list[Hashable]:
        """For text, a name for each token. Equal names in two runs mean the same."""
        return []


class LabelEncoder(Saved):
    """Turns what a file says of each example into the target."""

    if TYPE_CHECKING:

        @property
        def type(self) -> str:
            """The `Target.kind`."""

    @property
    def column_names(self) -> list[str]:
        """The columns that it is read from."""
        return []

    @property
    def extra_fields(self) -> tuple[str, ...]:
        """The `DataInfo.extras`."""
        return ()

    def read(self, cells: LabelCells) -> tuple[NDArray[Any], Mask]:
        """Parse each example's label, and tell which examples have one."""
        raise NotImplementedError(f"{self.type} has no cells")

    def strata(self, labels: NDArray[Any]) -> Indices | None:
        """A number for each example. Each is spread over the splits in proportion."""
        return None

    def fit(self, labels: NDArray[Any], request: LabelRequest) -> Self:
        """Fit it to the training split's labels."""
        return self

    def for_inputs(self, inputs: Inputs) -> Self:
        """Fit what depends on the features."""
        return self

    def encode(self, labels: NDArray[Any]) -> NDArray[Any]:
        """The targets of parsed labels."""
        return labels

    def separate(self, targets: NDArray[Any]) -> Iterator[tuple[Mask, NDArray[Any]]]:
        """For each label among the targets: which examples have it, and their targets."""
        yield np.ones(len(targets), np.bool_), targets

    def mismatch(self, labels: NDArray[Any], series: bool) -> str | None:
        """How later labels are unlike the training labels, if they are."""
        return None

    def absent_classes(self, labels: NDArray[Any]) -> list[str]:
        return []

    def count(self, train: Source) -> list[int]:
        """The `Target.counts`."""
        return []

    @abstractmethod
    def target(self, inputs: Inputs) -> Target:
        """The label as a task sees it, but for the counts."""

    @abstractmethod
    def describe(self) -> str:
        """The plan's line."""

    def show(self, target: NDArray[Any]) -> str | None:
        """Turn one example's target back into text. None if the inputs show it already."""
        return None

    def inherit(self, earlier: Self) -> Self:
        """This label, with all that a warm start can take over from `earlier`."""
        return self

    def output_names(self) -> list[Hashable]:
        """A name for each output. Equal names in two runs mean the same."""
        return []
