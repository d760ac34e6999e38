"""The contract of a bag that fits some of its tensors to the data directly, and not by steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.runtime.calling import Forward

FITTED = "fitted."
"""What those tensors' names start with. A warm start fits its own, and does not load them."""
_CHUNK = 512


@dataclass(frozen=True)
class FoldedExamples:
    """Some training examples, as whole arrays."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    weights: NDArray[Any]
    """In the loss, those of their classes included."""
    folds: NDArray[Any]
    grouped: bool = False
    """Whether they come in groups, and new examples in new ones."""

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each fold with some of its rows, until all have come."""
        for fold in np.unique(self.folds).tolist():
            rows = np.flatnonzero(self.folds == fold)
            for start in range(0, len(rows), _CHUNK):
                yield fold, rows[start : start + _CHUNK]


@runtime_checkable
class Fitted(Protocol):
    """A model with such tensors."""

    def fit_to(self, examples: FoldedExamples, seed: int) -> None:
        """Fill frozen parameters before the first step. It must start no thread."""

    def calibration(
        self, forward: Forward, examples: FoldedExamples, device: torch.device
    ) -> dict[str, Tensor]:
        """New values of buffers, for the weights that `forward` runs. No step may read them."""

    def taken_over(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the model loads of a warm start's tensors."""
