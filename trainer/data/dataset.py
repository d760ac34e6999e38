"""What every kind of data becomes before the engine sees it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.preprocessing import Preprocessing
from trainer.data.sources import Arrays, Rows, Source
from trainer.signature import INPUTS, TARGET, Field


@dataclass(frozen=True)
class Split(Source):
    """Preprocessed examples, along the first axis of each array."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    origins: NDArray[Any]
    """Each example's line in its file, for messages."""
    lengths: NDArray[Any] | None = None
    """For padded tokens: what each example's second axis may be cut to. They take few values."""

    @cached_property
    def fields(self) -> dict[str, Field]:
        padded = {INPUTS: self.lengths is not None, TARGET: False}
        return {
            name: Field(array.shape[1:], array.dtype.name, padded[name])
            for name, array in self.arrays.items()
        }

    @property
    def arrays(self) -> Arrays:
        return {INPUTS: self.inputs, TARGET: self.targets}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        return {name: array[rows] for name, array in self.arrays.items()}

    def select(self, rows: NDArray[Any]) -> "Split":
        lengths = None if self.lengths is None else self.lengths[rows]
        return Split(self.inputs[rows], self.targets[rows], self.origins[rows], lengths)

    def digest(self) -> str:
        """A hash of what the model sees, so it does not depend on how the file was saved."""
        content = hashlib.sha256(repr(self.inputs.shape).encode())
        for array in (self.inputs, self.targets):
            content.update(np.ascontiguousarray(array).data)
        return content.hexdigest()


@dataclass(frozen=True)
class Dataset:
    train: Split
    valid: Split | None
    test: Split | None
    preprocessing: Preprocessing
    notices: list[str]
    """What was skipped, left out or assumed on the way."""
    seen: dict[str, int] = field(default_factory=dict)
    """Where the user chose the split: by config key, the held-out examples that are trained on."""

    @property
    def task_type(self) -> str:
        return self.preprocessing.task_type

    @property
    def task_reason(self) -> str:
        return self.preprocessing.task_reason

    def describe(self) -> list[str]:
        """Lines for the plan: the splits, the label, and the columns by kind."""
        fitted = self.preprocessing
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        sizes = [f"{len(split):,} {name}" for name, split in splits.items() if split]
        return [
            f"rows: {', '.join(sizes)}",
            f"label: {fitted.label.describe()}",
            *fitted.features.describe(),
            f"inputs: {' × '.join(f'{size:,}' for size in fitted.input_shape)}",
        ]
