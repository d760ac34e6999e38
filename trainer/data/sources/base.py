"""What the engine needs from every kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.process.heartbeat import Heartbeat
from trainer.signature import Field

Arrays = dict[str, NDArray[Any]]
"""Some examples, as an array for each field with an example along the first axis."""
Rows = NDArray[np.int64] | slice
Order = Callable[[int, NDArray[np.int64]], NDArray[np.int64]]
"""From a seed and positions in the stream of examples, which goes on over epochs, to rows."""


class Places(NamedTuple):
    """Where some examples begin."""

    lines: NDArray[Any]
    files: list[str] | None = None
    """None if all the source's examples are in one file."""


def row_numbers(rows: Rows, count: int) -> NDArray[np.int64]:
    """`rows` of a source of `count` examples, as an array."""
    return np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows


class Source(ABC):
    """The encoded examples of one split, by number."""

    origins: NDArray[Any]
    """Each example's line in its file. A source without them has its own `locate` and length."""
    files: NDArray[np.object_] | None = None
    """The name of each example's file, where they differ."""
    order: Order | None = None
    """The order of training, if it is not a shuffle that is sorted anew for each epoch."""
    lengths: NDArray[Any] | None = None
    """What each example's padded fields may be cut to. They take few distinct values."""
    prompts: Sequence[Any] = ()
    """Of conversations, each one's `ChatPrompt`. A training split has only its first few."""
    words: Sequence[list[str]] = ()
    """Of tagged sentences that are held out, each one's words."""
    streamed = False
    """Whether `take` reads files or runs the user's code, which may need any time."""
    spread: Callable[[NDArray[np.int64], Arrays], dict[str, Any]] | None = None
    """If an answer is several rows, as a forecast is: makes those from examples and answers."""
    spread_texts: Mapping[str, Sequence[str]] = {}
    """By column, the texts of the user's that `spread` repeats."""
    rows_per_answer = 1

    @property
    @abstractmethod
    def fields(self) -> Mapping[str, Field]:
        """The name, shape and type of each part of an example."""

    @property
    @abstractmethod
    def arrays(self) -> Arrays:
        """The fields that exist as whole arrays, in memory or mapped. The rest need `take`."""

    @abstractmethod
    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        """Read every field of the given examples.

        In training, `keys` has a seed for each, which is new in each epoch. Without them, as in
        evaluation, an example is the same every time.
        """

    def locate(self, rows: Rows) -> Places:
        """Find the given examples in their files, for messages."""
        return Places(self.origins[rows], None if self.files is None else self.files[rows].tolist())

    @property
    def can_prefetch(self) -> bool:
        """Whether another thread may `take` while the model runs."""
        return True

    def start_readers(self, heartbeat: Heartbeat | None = None) -> None:
        """Fork the processes that read it and the other splits, if it has any.

        A worker does so before it starts a thread. They end with the process that started them.
        """
        return

    def __len__(self) -> int:
        return len(self.origins)

    @cached_property
    def buckets(self) -> list[int | None]:
        """The lengths that a batch can have. None is the examples' own shape."""
        return [None] if self.lengths is None else np.unique(self.lengths).tolist()

    def bucket_of(self, rows: Rows) -> int | None:
        """The length that a batch of these examples is cut to."""
        return None if self.lengths is None else int(self.lengths[rows].max())
