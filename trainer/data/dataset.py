"""What every kind of data becomes before the engine sees it."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.table.encoders import CategoryEncoder
from trainer.data.preprocessing import Preprocessing
from trainer.data.spelling import counted, listing, printable


@dataclass(frozen=True)
class Split:
    """Preprocessed examples, along the first axis of each array."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    origins: NDArray[Any]
    """Each example's line in its file, for messages."""

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: NDArray[Any]) -> "Split":
        return Split(self.inputs[rows], self.targets[rows], self.origins[rows])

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
        if fitted.classes:
            label = f"{len(fitted.classes):,} classes: {listing(fitted.classes)}"
        else:
            label = f"mean {fitted.target_mean:.6g}, deviation {fitted.target_scale:.6g}"
        numeric, categorical = [], []
        for encoder in fitted.features.encoders:
            if isinstance(encoder, CategoryEncoder):
                categorical.append(f"{encoder.column} ({len(encoder.categories)})")
            else:
                numeric.append(encoder.column)
        groups = {"numeric": numeric, "categorical": categorical, "unused": fitted.features.unused}
        return [
            f"rows: {', '.join(sizes)}",
            f"label: {printable(fitted.label.column)} ({label})",
            *(
                f"{counted(len(names), f'{kind} column')}: {listing(names, most=20)}"
                for kind, names in groups.items()
                if names
            ),
            f"inputs: {fitted.input_shape[0]:,}",
        ]
