"""Precision, recall and F-scores, and their means over classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

RECALL_WEIGHTS = {"precision": 0.0, "recall": 1.0, "f1": 0.5, "f2": 0.8}
"""Each is the harmonic mean of recall, with this weight, and precision."""


@dataclass(frozen=True)
class Counts:
    """For each class, its examples that were predicted rightly, are true, and were predicted.

    The classes are along the last axis.
    """

    right: Tensor
    true: Tensor
    predicted: Tensor

    def of(self, one: int) -> "Counts":
        return Counts(*(each[..., [one]] for each in (self.right, self.true, self.predicted)))

    def each(self, weight: float) -> Tensor:
        """The score of each class, for a weight of `RECALL_WEIGHTS`. 0/0 is 0."""
        total = weight * self.true.double() + (1 - weight) * self.predicted.double()
        return (self.right / total).nan_to_num(0.0)

    def macro(self, weight: float) -> Tensor:
        """The mean over the classes that are true or predicted somewhere; NaN if none is."""
        return self.each(weight).where(self.true + self.predicted > 0, math.nan).nanmean(dim=-1)

    def micro(self, weight: float) -> Tensor:
        sums = (each.sum(dim=-1, keepdim=True) for each in (self.right, self.true, self.predicted))
        return Counts(*sums).macro(weight)

    def weighted(self, weight: float) -> Tensor:
        return (self.each(weight) * self.true).sum(dim=-1) / self.true.sum(dim=-1)


def _named(suffix: str, measure: Callable[..., Tensor]) -> dict[str, Callable[[Counts], Tensor]]:
    return {name + suffix: partial(measure, weight=w) for name, w in RECALL_WEIGHTS.items()}


MEANS = (
    _named("", Counts.macro)
    | _named("_macro", Counts.macro)
    | _named("_micro", Counts.micro)
    | _named("_weighted", Counts.weighted)
)
PER_CLASS = _named("_per_class", Counts.each)
