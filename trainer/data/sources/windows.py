"""Overlapping windows on a run of tokens, with each token held once."""

import hashlib
import mmap
import os

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trainer.data.sources import Arrays
from trainer.signature import INPUTS, TARGET

NO_TARGET = -1
TOKEN_BYTES = 4


def window_count(tokens: int, context: int, stride: int) -> int:
    """How many windows it takes to reach the last token. Each has a target."""
    return 1 + min(max(0, -(-(tokens - 1 - context) // stride)), (tokens - 2) // stride)


class TokenStore:
    """Collects tokens in a file in memory, and then cuts them into a language model's examples."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("tokens"), "w+b")
        self.digest, self.count = hashlib.sha256(), 0

    def append(self, tokens: NDArray[np.int32]) -> None:
        self._file.write(tokens.data)
        self.digest.update(tokens.data)
        self.count += len(tokens)

    def windows(self, context: int, stride: int) -> Arrays:
        """Each window and its next tokens. The last is filled up with places of no target."""
        count = window_count(self.count, context, stride)
        self._file.truncate(TOKEN_BYTES * ((count - 1) * stride + context + 1))
        inputs, targets = self._mapped()[:-1], self._mapped()[1:]
        inputs[self.count - 1 :], targets[self.count - 1 :] = 0, NO_TARGET
        # Writeable, or torch would want a copy.
        return {
            name: sliding_window_view(tokens, context, writeable=True)[::stride]
            for name, tokens in ((INPUTS, inputs), (TARGET, targets))
        }

    def close(self) -> None:
        """Close the file. The windows stay valid."""
        self._file.close()

    def _mapped(self) -> NDArray[np.int32]:
        """Map the tokens copy-on-write, so that inputs and targets share nearly all pages."""
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), np.int32)
