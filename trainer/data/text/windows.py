"""From a passage to a language model's examples, with each token held once."""

import hashlib
import mmap
import os
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trainer.data.dataset import Split
from trainer.data.memory import check_memory
from trainer.data.text.features import TextFeatures
from trainer.data.text.passage import Passage
from trainer.data.text.tokenizers import Characters, Tokens
from trainer.errors import refuse
from trainer.wording import counted

_NO_TARGET = -1
_TOKEN_BYTES = 4


def cut_windows(
    passage: Passage,
    features: TextFeatures,
    context: int,
    stride: int,
    key: str,
    notices: list[str],
) -> tuple[Split, str]:
    """The windows, of which the last is filled up with no target, and a hash of the tokens."""
    fewest = passage.characters // (1 if isinstance(features.tokenizer, Characters) else 4)
    # A window has a line's number, and a place in each epoch's order.
    check_memory(_TOKEN_BYTES * fewest + 12 * fewest // stride, passage.path, key)
    digest, total, unknown = hashlib.sha256(), 0, 0
    with os.fdopen(os.memfd_create("tokens"), "w+b") as store:
        for tokens in features.encode_blocks(passage.blocks()):
            store.write(tokens.data)
            digest.update(tokens.data)
            total += len(tokens)
            unknown += int(np.count_nonzero(tokens == features.tokenizer.unknown))
        if total < 2:
            found = counted(total, "token")
            raise refuse(key, f"It gives {found} of {passage.path.name}; a language model needs 2.")
        count = 1 + max(0, -(-(total - 1 - context) // stride))
        length = (count - 1) * stride + context
        store.truncate(_TOKEN_BYTES * (length + 1))
        inputs, targets = _mapped(store)[:-1], _mapped(store)[1:]
    inputs[total - 1 :], targets[total - 1 :] = 0, _NO_TARGET
    if unknown:
        notices.append(f"{key} has {counted(unknown, 'token')} that the tokenizer does not know.")
    # Writeable, or torch would want a copy.
    split = Split(
        sliding_window_view(inputs, context, writeable=True)[::stride],
        sliding_window_view(targets, context, writeable=True)[::stride],
        _first_lines(passage, count, stride, total),
    )
    return split, digest.hexdigest()


def _mapped(store: IO[bytes]) -> Tokens:
    """Copy on write: inputs and targets share all but the pages where their fillings differ."""
    return np.frombuffer(mmap.mmap(store.fileno(), 0, access=mmap.ACCESS_COPY), np.int32)


def _first_lines(passage: Passage, count: int, stride: int, tokens: int) -> NDArray[np.int32]:
    """Exact for characters, and near enough for a message with other tokens."""
    lines = np.empty(count, np.int32)
    step, line, start, first = stride * passage.characters, passage.first_line, 0, 0
    for block in passage.blocks():
        end = start + len(block)
        last = min(count, -(-end * tokens // step))
        breaks = np.flatnonzero(np.frombuffer(block.encode("ascii", "replace"), np.uint8) == 10)
        offsets = np.arange(first, last) * step // tokens - start
        lines[first:last] = line + np.searchsorted(breaks, offsets)
        line, start, first = line + len(breaks), end, last
    return lines
