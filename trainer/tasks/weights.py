"""`task.class_weights`: how much each class counts in the loss."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.errors import Problems, did_you_mean
from trainer.schema.task import ClassWeights

Weights = list[float]
"""By class."""

_CLASSES_NAMED = 12
_RARE_RATIO = 3
"""A class is rare if another has this many times its examples."""


@dataclass(frozen=True)
class ClassCounts:
    """Of the training split."""

    examples: int
    by_class: Sequence[int]
    """For a language model, by token. Empty if the run did not record them."""

    @property
    def has_rare_class(self) -> bool:
        sizes = [size for size in self.by_class if size]
        return bool(sizes) and max(sizes) >= _RARE_RATIO * min(sizes)

    def log_shares(self, classes: int) -> Tensor:
        """Classes with no example share one between them, so that none is impossible."""
        sizes = torch.tensor(self.by_class or [1] * classes, dtype=torch.float64)
        return sizes.clamp(min=1 / classes).log().log_softmax(dim=0)


def example_weights(wanted: ClassWeights, classes: Sequence[str], counts: ClassCounts) -> Weights:
    """For one class an example. The training examples average 1, so the loss keeps its scale."""
    sizes = torch.tensor(counts.by_class, dtype=torch.float64)
    weights = 1 / sizes.clamp(min=1) if wanted == "balanced" else _named(wanted, classes)
    return (weights * sizes.sum() / (weights * sizes).sum()).tolist()


def presence_weights(wanted: ClassWeights, classes: Sequence[str], counts: ClassCounts) -> Weights:
    """For multilabel: what an example that has the class counts, against 1 for one without."""
    if wanted != "balanced":
        return _named(wanted, classes).tolist()
    present = torch.tensor(counts.by_class, dtype=torch.float64)
    return ((counts.examples - present).clamp(min=1) / present.clamp(min=1)).tolist()


def as_tensor(weights: Weights, like: Tensor) -> Tensor:
    """Made of scalars, as a step that holds a constant tensor cannot be compiled."""
    return torch.stack([like.new_full((), weight) for weight in weights])


def weights_meaning(weights: Weights | None) -> str:
    """What the weights add to the meaning of a loss."""
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:8]
    return "" if weights is None else f" weighted {digest}"


def no_such_class(name: str, classes: Sequence[str]) -> str:
    known = ", ".join(classes[:_CLASSES_NAMED]) + ", ..." * (len(classes) > _CLASSES_NAMED)
    return f"There is no such class.{did_you_mean(name, classes)}\nThe classes: {known}"


def _named(weights: Mapping[str, float], classes: Sequence[str]) -> Tensor:
    problems = Problems()
    for name in weights:
        if name not in classes:
            problems.add(f"task.class_weights.{name}", no_such_class(name, classes))
    problems.raise_if_any()
    return torch.tensor([weights.get(name, 1.0) for name in classes], dtype=torch.float64)
