"""Encoders: each turns one column into some of the model's inputs."""

from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.outliers import without_outliers
from trainer.data.saved import Saved
from trainer.data.table.categories import ABSENT, UNKNOWN, commonest_first, look_up
from trainer.data.table.cells import Column, Floats
from trainer.data.table.numbers import NumberReader
from trainer.data.table.words import WordsEncoder
from trainer.wording import counted, quoted

MAX_CATEGORIES = 100

Inputs = NDArray[np.float32]


class NumberEncoder(Saved):
    """`(value - mean) / scale`, followed by a flag for "missing" if training saw any."""

    type: Literal["number"] = "number"
    column: str
    fill: float
    flags_missing: bool
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    bounds: tuple[float, float] | None = None
    """Values are capped to these first."""

    @classmethod
    def fit(cls, column: str, values: Floats, normalize: bool) -> Self:
        known = np.sort(values[~np.isnan(values)])
        fill, flags_missing = float(known[len(known) // 2]), len(known) < len(values)
        if not normalize:
            return cls(column=column, fill=fill, flags_missing=flags_missing)
        usual = without_outliers(known)
        low, high = float(usual[0]), float(usual[-1])
        span = high - low
        return cls(
            column=column,
            fill=fill,
            flags_missing=flags_missing,
            mean=float(usual.mean()) if span else low,
            # A nearly constant column has a tiny deviation, which would magnify its rare values.
            scale=max(float(usual.std()), span / 6) if span else 1.0,
            bounds=(low - span, high + span),
        )

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def encode(self, column: Column, numbers: NumberReader, out: Inputs) -> str | None:
        """Fill `out`, which has a row per input. Returns what the user should hear of it."""
        values = numbers.read(column)
        missing = np.isnan(values)
        filled = np.where(missing, self.fill, values)
        capped = filled.clip(*self.bounds) if self.bounds else filled
        out[0] = (capped - self.mean) / self.scale
        if self.flags_missing:
            out[1] = missing
        constant = self.bounds is not None and self.bounds[0] == self.bounds[1]
        if not constant and len(far := np.flatnonzero(capped != filled)):
            return _remark(column, far, "far outside the usual range, and capped")
        if not self.flags_missing and len(gaps := np.flatnonzero(missing)):
            return _remark(column, gaps, "missing, and filled with the training median")
        return None


class CategoryEncoder(Saved):
    """One-hot, followed by a flag for "any other" and one for "missing" if training saw any."""

    type: Literal["category"] = "category"
    column: str
    categories: list[str]
    flags_other: bool
    flags_missing: bool

    @classmethod
    def fit(cls, column: str, counts: Counter[str], rows: int) -> Self:
        return cls(
            column=column,
            categories=sorted(commonest_first(counts)[:MAX_CATEGORIES]),
            flags_other=len(counts) > MAX_CATEGORIES,
            flags_missing=counts.total() < rows,
        )

    @property
    def width(self) -> int:
        return len(self.categories) + self.flags_other + self.flags_missing

    def encode(self, column: Column, numbers: NumberReader, out: Inputs) -> str | None:
        indices = look_up(column, self.categories)
        known = np.flatnonzero(indices >= 0)
        out[indices[known], known] = 1
        if self.flags_other:
            out[len(self.categories)] = indices == UNKNOWN
        if self.flags_missing:
            out[-1] = indices == ABSENT
        if self.flags_other or not len(unseen := np.flatnonzero(indices == UNKNOWN)):
            return None
        return _remark(column, unseen, "not seen in training, and read as no category")


Encoder = Annotated[NumberEncoder | CategoryEncoder | WordsEncoder, Field(discriminator="type")]


def _remark(column: Column, rows: NDArray[np.intp], what: str) -> str:
    return (
        f"{column.path.name}, column {quoted(column.name)}: {counted(len(rows), 'value')} {what} "
        f"(first {quoted(column.text(int(rows[0])))}, {column.where(int(rows[0]))})."
    )
