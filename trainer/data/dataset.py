"""What every kind of data becomes before the engine sees it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Split:
    """Preprocessed examples, along the first axis of each array."""

    inputs: NDArray[Any]
    targets: NDArray[Any]
    origins: NDArray[Any]
    """Each example's line in its file, for messages."""

    def __len__(self) -> int:
        return len(self.inputs)
