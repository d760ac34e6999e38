"""Several labels of any kinds, each read from a column of its own."""

from collections.abc import Hashable, Iterator
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.cells import Indices, Mask
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.labels import ClassLabel, NumberLabel
from trainer.data.columns.multilabel import MultiLabel
from trainer.data.examples import LabelCells
from trainer.data.sources import Source
from trainer.data.sources.arrays import ArraySource
from trainer.data.spelling import name_key
from trainer.errors import Problems, refuse
from trainer.schema.task.base import LabelRequest
from trainer.signature import TARGET, Inputs, Target
from trainer.wording import printable, quoted

OneLabel = ClassLabel | NumberLabel | MultiLabel


class SeveralLabels(LabelEncoder):
    """The labels' targets side by side, as float32. An example that lacks one has NaN there."""

    type: Literal["multi"] = "multi"
    labels: list[Annotated[OneLabel, Field(discriminator="type")]] = Field(min_length=2)

    @property
    def column_names(self) -> list[str]:
        return [label.column for label in self.labels]

    def read(self, cells: LabelCells) -> tuple[NDArray[Any], Mask]:
        problems, blocks = Problems(), []
        for label, column in zip(self.labels, cells.columns, strict=True):
            with problems.collect():
                values, present = label.read(LabelCells([column], cells.numbers))
                blocks.append(np.where(present[:, None], values.reshape(len(values), -1), np.nan))
        problems.raise_if_any()
        labels = np.hstack(blocks)
        return labels, np.asarray(~np.isnan(labels).all(axis=1))

    def strata(self, labels: NDArray[Any]) -> Indices | None:
        """Those of the first label that has any. Examples that lack it are a stratum too."""
        for label, _, present, values in self._each(labels):
            if (found := label.strata(values)) is not None:
                strata = np.zeros(len(labels), np.int64)
                strata[present] = found + 1
                return strata
        return None

    def fit(self, labels: NDArray[Any], request: LabelRequest) -> Self:
        fitted = []
        for label, _, present, values in self._each(labels):
            if not present.any():
                raise refuse("data.label", f"No training row has a {quoted(label.column)}.")
            fitted.append(label.fit(values, dict(request.heads).get(label.column, request)))
        return self.model_copy(update={"labels": fitted})

    def encode(self, labels: NDArray[Any]) -> NDArray[np.float32]:
        targets = np.full(labels.shape, np.nan, np.float32)
        for label, span, present, values in self._each(labels):
            targets[present, span] = label.encode(values).reshape(-1, span.stop - span.start)
        return targets

    def separate(self, targets: NDArray[Any]) -> Iterator[tuple[Mask, NDArray[Any]]]:
        for label, _, present, values in self._each(targets):
            if present.any():
                yield present, _as_targets(label, values)

    def mismatch(self, labels: NDArray[Any], series: bool) -> str | None:
        for label, _, present, values in self._each(labels):
            if present.any() and (found := label.mismatch(values, series)):
                return f"In {quoted(label.column)}: {found}"
        return None

    def absent_classes(self, labels: NDArray[Any]) -> list[str]:
        return [
            f"{label.column}={name}"
            for label, _, _, values in self._each(labels)
            for name in label.absent_classes(values)
        ]

    def count(self, train: Source) -> list[int]:
        counts = []
        for label, _, present, values in self._each(train.arrays[TARGET]):
            own = ArraySource({TARGET: _as_targets(label, values)}, train.origins[present])
            counts += [len(own), *label.count(own)]
        return counts

    def target(self, inputs: Inputs) -> Target:
        heads = {label.column: label.target(inputs) for label in self.labels}
        return Target(self.type, shape=(sum(map(_places, self.labels)),), heads=heads)

    def describe(self) -> str:
        return "; ".join(label.describe() for label in self.labels)

    def show(self, target: NDArray[Any]) -> str:
        return "; ".join(
            f"{printable(label.column)}: {label.show(_as_targets(label, values)[0])}"
            for label, _, present, values in self._each(target[None])
            if present.any()
        )

    def inherit(self, earlier: Self) -> Self:
        old: dict[tuple[str, str], Any] = {
            (name_key(label.column), label.type): label for label in earlier.labels
        }
        labels = [
            label.inherit(old.get((name_key(label.column), label.type), label))
            for label in self.labels
        ]
        return self.model_copy(update={"labels": labels})

    def output_names(self) -> list[Hashable]:
        return [
            (name_key(each.column), name) for each in self.labels for name in each.output_names()
        ]

    def _each(self, joined: NDArray[Any]) -> Iterator[tuple[OneLabel, slice, Mask, NDArray[Any]]]:
        """Each label, its place in a row, the rows that have it, and what those hold there."""
        start = 0
        for label in self.labels:
            span = slice(start, start := start + _places(label))
            present = ~np.isnan(joined[:, span.start])
            values = joined[present, span]
            yield label, span, present, values if label.type == "multilabel" else values[:, 0]


def _places(label: OneLabel) -> int:
    return len(label.classes) if label.type == "multilabel" else 1


def _as_targets(label: OneLabel, values: NDArray[Any]) -> NDArray[Any]:
    return values if label.type == "regression" else values.astype(np.int64)
