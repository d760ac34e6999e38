"""The keys that are about a label's classes: `task.class_weights` and `task.positive_class`."""

import contextlib
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import Problems, did_you_mean, refuse
from trainer.schema.task.base import ClassWeights

Weights = list[float]
"""By class."""

_CLASSES_NAMED = 12
_RARE_RATIO = 3
"""A class is rare if another has this many times its examples."""
_NEGATIVE = re.compile(r"(?i)(no|not|non|none|false|neg|negative)([\W_].*)?")
_LETTER_PAIRS = (["n", "y"], ["f", "t"])


@dataclass(frozen=True)
class ClassCounts:
    """How often each class comes in the training split."""

    examples: int
    by_class: Sequence[int]
    """For a language model, by token. Empty if the run did not record them."""

    @property
    def has_rare_class(self) -> bool:
        sizes = [size for size in self.by_class if size]
        return bool(sizes) and max(sizes) >= _RARE_RATIO * min(sizes)

    def log_shares(self, classes: int, weights: Weights | None = None) -> Tensor:
        """Return the log of each share. Absent classes share one example, so none is ruled out.

        With class `weights`, these are the constant logits of the least weighted loss.
        """
        sizes = torch.tensor(self.by_class or [1] * classes, dtype=torch.float64)
        logits = sizes.clamp(min=1 / classes).log().log_softmax(dim=0)
        return logits + logits.new_tensor(weights).log() if weights else logits


def example_weights(wanted: ClassWeights, classes: Sequence[str], counts: ClassCounts) -> Weights:
    """Weigh classes so that the training examples average 1, and the loss keeps its scale."""
    sizes = torch.tensor(counts.by_class, dtype=torch.float64)
    weights = 1 / sizes.clamp(min=1) if wanted == "balanced" else _named(wanted, classes)
    return (weights * sizes.sum() / (weights * sizes).sum()).tolist()


def presence_weights(wanted: ClassWeights, classes: Sequence[str], counts: ClassCounts) -> Weights:
    """Weigh the examples that have each class of a multilabel task, against 1 for the others."""
    if wanted != "balanced":
        return _named(wanted, classes).tolist()
    present = torch.tensor(counts.by_class, dtype=torch.float64)
    return ((counts.examples - present).clamp(min=1) / present.clamp(min=1)).tolist()


def as_tensor(weights: Weights, like: Tensor) -> Tensor:
    """Build the tensor from scalars, as a step that holds a constant tensor cannot be compiled."""
    return torch.stack([like.new_full((), weight) for weight in weights])


def mean_log_odds(members: Tensor) -> Tensor:
    """Average log odds along the first axis by their probabilities, so no sure member dominates."""
    yes, no = -functional.softplus(-members), -functional.softplus(members)
    return yes.logsumexp(dim=0) - no.logsumexp(dim=0)


def weights_meaning(weights: Weights | None) -> str:
    """Return what the weights add to the `meaning` of a loss."""
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:8]
    return "" if weights is None else f" weighted {digest}"


def positive_class(wanted: str | None, classes: Sequence[str], counts: ClassCounts) -> int:
    """Choose one of two: the named, the larger number, the yes, the clearly rarer or the second."""
    if wanted is not None:
        if wanted not in classes:
            raise refuse("task.positive_class", no_such_class(wanted, classes))
        return classes.index(wanted)
    with contextlib.suppress(ValueError):
        return int(float(classes[1]) >= float(classes[0]))
    letters = [name.casefold() for name in classes]
    if sorted(letters) in _LETTER_PAIRS:
        return letters.index(max(letters))
    negative = [bool(_NEGATIVE.fullmatch(name)) for name in classes]
    if sum(negative) == 1:
        return negative.index(False)
    # Of two classes of about one size, the rarer would change from one split to the next.
    first, second = counts.by_class or (0, 0)
    return 0 if 3 * first < 2 * second else 1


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
