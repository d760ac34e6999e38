"""Classes and numbers as the target: one for each example, or one for each place of an array."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from trainer.data.cells import Column, Floats, Indices, Mask
from trainer.data.columns.base import LabelEncoder
from trainer.data.examples import LabelCells
from trainer.data.parsing.categories import ABSENT, UNKNOWN, look_up
from trainer.data.parsing.numbers import LARGEST, NumberReader
from trainer.data.parsing.units import Notation, read_numbers
from trainer.data.sources import Source
from trainer.data.spelling import name_key, value_key
from trainer.data.statistics.drift import ValueProfile
from trainer.data.statistics.outliers import without_codes
from trainer.data.statistics.peaks import FEW_EXAMPLES
from trainer.errors import refuse
from trainer.schema.task.base import LabelRequest
from trainer.signature import TARGET, Inputs, Target
from trainer.wording import listing, printable

_MOST_PROFILED = 2**20
_MOST_SHOWN = 8
_LEFT_OUT = -1


class _ColumnLabel(LabelEncoder):
    """A label that is read from one column or array."""

    column: str
    shape: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list)
    """Of one example's label, if it is an array."""
    codes_below: float | None = None
    """Below this, a number of nines such as -9999 stands for a missing label."""

    @property
    def column_names(self) -> list[str]:
        return [self.column]

    def read(self, cells: LabelCells) -> tuple[NDArray[Any], Mask]:
        subject = str(cells.column.path)
        if not self.shape and len(rows := cells.not_one_hot()):
            reason = "has no class or several, as only suits multilabel"
            raise refuse(subject, f"The label at index {rows[0]} {reason}.")
        if not self.shape and (cells.array is None or cells.flags is not None):
            values = self._read_cells(cells.column, cells.numbers)
            return values, ~np.isnan(values)
        shape = [] if cells.array is None else list(cells.array.shape[1:])
        if cells.array is None or shape != self.shape:
            raise refuse(subject, f"Its labels have shape {shape}, and the model's {self.shape}.")
        return self._read_array(cells.array, cells.column.path)

    @abstractmethod
    def _read_cells(self, column: Column, numbers: NumberReader) -> Floats:
        """A number for each row, or NaN if it has no label."""

    @abstractmethod
    def _read_array(self, array: NDArray[Any], path: Path) -> tuple[NDArray[Any], Mask]:
        """Parse the labels of an array, and mark the examples that have one."""

    def _places(self) -> str:
        return f", in each of {' × '.join(map(str, self.shape))} places" if self.shape else ""


class ClassLabel(_ColumnLabel):
    """One class out of several. The target is its number."""

    type: Literal["classification"] = "classification"
    classes: list[str] = Field(min_length=2)
    """As the training file spells them."""
    values: list[float] | None = None
    """Ascending, if the classes are numbers; then `3` and `3.0` are one class."""

    @model_validator(mode="after")
    def _one_value_each(self) -> Self:
        if self.values is not None and len(self.values) != len(self.classes):
            raise ValueError("there must be one value for each class")
        return self

    def _read_cells(self, column: Column, numbers: NumberReader) -> Floats:
        if self.values is None:
            indices = look_up(column, self.classes)
        else:
            values = without_codes(numbers.read(column), self.codes_below)
            indices = np.where(np.isnan(values), ABSENT, UNKNOWN)
            known = np.isin(values, self.values)
            indices[known] = np.searchsorted(self.values, values[known])
        if (unknown := indices == UNKNOWN).any():
            raise column.refuse(
                unknown, f"is not a class of the training data: {listing(self.classes)}."
            )
        return np.where(indices == ABSENT, np.nan, indices)

    def _read_array(self, array: NDArray[Any], path: Path) -> tuple[NDArray[Any], Mask]:
        known = array >= 0
        last = len(self.classes) - 1
        wrong = known & ((array > last) | (array != np.floor(array)))
        _refuse_places(array, wrong, path, f"is no class number from 0 to {last}, nor negative")
        numbers = np.full(array.shape, _LEFT_OUT, np.int16)
        numbers[known] = array[known]
        return numbers, np.asarray(known.reshape(len(array), -1).any(axis=1))

    def strata(self, labels: NDArray[Any]) -> Indices | None:
        return None if self.shape else self.encode(labels)

    def encode(self, labels: NDArray[Any]) -> Indices:
        return labels.astype(np.int64)

    def absent_classes(self, labels: NDArray[Any]) -> list[str]:
        return [self.classes[at] for at in np.flatnonzero(self._tally(self.encode(labels)) == 0)]

    def count(self, train: Source) -> list[int]:
        return list(map(int, self._tally(train.arrays[TARGET])))

    def _tally(self, targets: Indices) -> Indices:
        return np.bincount(targets[targets >= 0], minlength=len(self.classes))

    def target(self, inputs: Inputs) -> Target:
        return Target(self.type, shape=tuple(self.shape), classes=self.classes)

    def describe(self) -> str:
        classes = f"{len(self.classes):,} classes: {listing(self.classes)}"
        return f"{printable(self.column)} ({classes}){self._places()}"

    def show(self, target: NDArray[Any]) -> str:
        return ", ".join(self.classes[at] for at in np.unique(target)[-_MOST_SHOWN:] if at >= 0)

    def output_names(self) -> list[Hashable]:
        if self.values is None:
            return class_names(self.type, self.classes)
        return [(self.type, f"{value:.17g}") for value in self.values]


class NumberLabel(_ColumnLabel):
    """A number. The target is `(label - mean) / scale`."""

    type: Literal["regression"] = "regression"
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    centre: float | None = None
    """The training labels' mean, if they stay in their own units."""
    notation: Notation | None = None
    profile: ValueProfile | None = None
    quantiles: list[tuple[float, float]] = Field(default_factory=list)
    """If it is predicted by quantiles: each level, with that quantile of the training labels."""

    def _read_cells(self, column: Column, numbers: NumberReader) -> Floats:
        return without_codes(read_numbers(column, numbers, self.notation), self.codes_below)

    def _read_array(self, array: NDArray[Any], path: Path) -> tuple[NDArray[Any], Mask]:
        values = np.array(array, np.float64, order="C")
        _refuse_places(values, np.abs(values) > LARGEST, path, f"is beyond {LARGEST:.1e}")
        missing = np.isnan(values)
        present = ~missing.all(axis=tuple(range(1, values.ndim)), keepdims=True)
        _refuse_places(values, missing & present, path, "is missing in a label that has numbers")
        return values, present.ravel()

    def fit(self, labels: NDArray[Any], request: LabelRequest) -> Self:
        mean, sample, levels = float(labels.mean()), self._sample(labels), request.quantiles
        quantiles = [(level, float(np.quantile(sample, level))) for level in levels]
        found = {"profile": ValueProfile.fit(sample), "quantiles": quantiles}
        if not request.scaled:
            return self.model_copy(update=found | {"centre": mean})
        scale = float(labels.std()) if np.ptp(labels) else 0.0
        return self.model_copy(update=found | {"mean": mean, "scale": scale or 1.0})

    def encode(self, labels: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray((labels - self.mean) / self.scale, np.float32)

    def mismatch(self, labels: NDArray[Any], series: bool) -> str | None:
        # The numbers of one array are a single example, however many they are.
        if self.profile is None or (self.shape and len(labels) < FEW_EXAMPLES):
            return None
        return self.profile.mismatch(self._sample(labels), series)

    def _sample(self, labels: NDArray[Any]) -> NDArray[Any]:
        return labels[:: 1 + labels.size // _MOST_PROFILED] if self.shape else labels

    def target(self, inputs: Inputs) -> Target:
        centre = self.mean if self.centre is None else self.centre
        return Target(
            self.type,
            shape=tuple(self.shape),
            mean=self.mean,
            scale=self.scale,
            centre=centre,
            quantiles=dict(self.quantiles),
        )

    def describe(self) -> str:
        unit = f", in {printable(self.notation.symbol)}" if self.notation else ""
        facts = f"mean {self.mean:.6g}, deviation {self.scale:.6g}"
        if self.centre is not None:
            facts = f"mean {self.centre:.6g}, not standardized"
        return f"{printable(self.column)} ({facts}{unit}){self._places()}"

    def show(self, target: NDArray[Any]) -> str:
        return ", ".join(f"{x * self.scale + self.mean:.6g}" for x in target.flat[:_MOST_SHOWN])

    def inherit(self, earlier: Self) -> Self:
        same = name_key(self.column) == name_key(earlier.column) and self.shape == earlier.shape
        if same and self.centre is None and earlier.centre is None:
            return earlier.model_copy(update={"column": self.column, "quantiles": self.quantiles})
        return self

    def output_names(self) -> list[Hashable]:
        name = name_key(self.column), self.mean, self.scale
        levels: list[Hashable] = [level for level, _ in self.quantiles] or ["mean"]
        return [(*name, at, level) for at in range(math.prod(self.shape)) for level in levels]


def class_names(kind: str, classes: Sequence[str]) -> list[Hashable]:
    """The `LabelEncoder.output_names` of classes that are text."""
    keys = list(map(value_key, classes))
    # Classes that were kept apart by their letter case go by their spelling.
    return [(kind, name) for name in (keys if len(set(keys)) == len(keys) else classes)]


def _refuse_places(array: NDArray[Any], wrong: Mask, path: Path, fault: str) -> None:
    if wrong.any():
        index = list(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise refuse(f"{path}, index {index}", f"The label {array[tuple(index)]} {fault}.")
