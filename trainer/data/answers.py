"""The labels of pictures and arrays, read by the rules of a table's label column."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.data.labels import MAX_CLASSES, Label, infer_label
from trainer.data.table.cells import Column, Mask, Table
from trainer.data.table.multilabel import MultiLabel, fit_multilabel, holds_lists
from trainer.data.table.numbers import NumberReader
from trainer.errors import refuse

AnyLabel = Label | MultiLabel


@dataclass(frozen=True)
class Answers:
    column: Column
    numbers: NumberReader
    classes_because: str | None = None
    """Why they are classes whatever they look like, unless a task is set."""
    verbatim: bool = False
    """No two spellings are one class, and none stands for a missing label."""
    flags: NDArray[np.uint8] | None = None
    """If they came as a 0 or 1 for each class. Then `column` has each row's first class."""

    @classmethod
    def of(cls, column: Column, because: str | None = None, verbatim: bool = False) -> Self:
        table = Table(column.path, {column.name: column}, column.lines)
        return cls(column, NumberReader(table, "point"), because, verbatim)

    @classmethod
    def of_values(cls, path: Path, values: NDArray[Any], because: str | None = None) -> Self:
        kind = values.dtype.kind
        if kind in "SU":
            texts = np.strings.decode(values, "utf-8", "replace") if kind == "S" else values
            cells = pa.array([text.strip() for text in texts.tolist()], pa.string())
        else:
            native = values.astype(np.float64 if kind == "f" else values.dtype.newbyteorder("="))
            cells = pa.array(native).cast(pa.string())
        # By this name, a long run of integers is taken for classes, and one of floats is not.
        name = "target" if kind == "f" else "label"
        return cls.of(Column(path, name, cells, np.arange(len(values)), "index"), because)

    @classmethod
    def of_flags(cls, path: Path, flags: NDArray[Any]) -> Self:
        if flags.shape[1] > MAX_CLASSES:
            reason = f"The labels have {flags.shape[1]:,} classes; the limit is {MAX_CLASSES:,}."
            raise refuse(str(path), reason)
        first = cls.of_values(path, flags.argmax(axis=1), "the labels are one-hot")
        return replace(first, flags=np.ascontiguousarray(flags, np.uint8))

    def infer(self, task_type: str, notices: list[str]) -> tuple[AnyLabel, str]:
        """The label, not yet scaled, and the reason for its task."""
        several = len(self._not_one_hot()) > 0 if self.classes_because else holds_lists(self.column)
        if task_type == "multilabel" or (task_type == "auto" and several):
            reason = "an example may have several classes" if several else "set by task.type"
            if self.flags is None:
                return fit_multilabel([self.column], notices), reason
            names = [str(at) for at in range(self.flags.shape[1])]
            return MultiLabel(columns=names, classes=names), reason
        if self.classes_because and task_type in ("auto", "classification"):
            kind: Literal["category"] | None = "category" if self.verbatim else None
            label, _ = infer_label(self.column, self.numbers, "classification", kind, notices)
            return label, self.classes_because
        return infer_label(self.column, self.numbers, task_type, None, notices)

    def read(self, label: AnyLabel) -> tuple[NDArray[Any], Mask]:
        """Each example's label, and which examples have one."""
        subject = str(self.column.path)
        if isinstance(label, MultiLabel):
            if self.flags is None and len(label.columns) == 1:
                return label.read_all([self.column])
            if self.flags is None or self.flags.shape[1] != len(label.classes):
                raise refuse(
                    subject, f"Each label must be a row of {len(label.classes)} 0s and 1s."
                )
            return self.flags, np.ones(len(self.flags), np.bool_)
        if len(rows := self._not_one_hot()):
            reason = (
                f"The label at index {rows[0]} has no class or several, as only suits multilabel."
            )
            raise refuse(subject, reason)
        values = label.read(self.column, self.numbers)
        return values, ~np.isnan(values)

    def _not_one_hot(self) -> NDArray[np.intp]:
        return np.flatnonzero([] if self.flags is None else self.flags.sum(axis=1) != 1)
