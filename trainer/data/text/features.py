"""How texts become inputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.saved import Saved
from trainer.data.text.tokenizers import Tokenizer, Tokens, Words
from trainer.signature import TokenInputs
from trainer.wording import quoted

# A batch is as long as its longest text, so the buckets that count lie among the long ones.
_BUCKET_QUANTILES = (0.9, 0.99, 1.0)
_BUCKET_MULTIPLE = 8


def bucket_lengths(sizes: Sequence[int], most: int) -> list[int]:
    """The few lengths to pad to, for texts of these numbers of tokens."""
    bounds = np.quantile(sizes, _BUCKET_QUANTILES, method="higher").clip(min=1)
    rounded = -(-bounds // _BUCKET_MULTIPLE) * _BUCKET_MULTIPLE
    return sorted(set(rounded.clip(max=most).tolist()))


class TextFeatures(Saved):
    type: Literal["text"] = "text"
    tokenizer: Tokenizer
    lengths: list[int] = Field(min_length=1)
    """The buckets: the lengths that a batch can have, ascending."""
    column: str | None = None
    """The table's column of texts. None for a language model."""

    @property
    def inputs(self) -> TokenInputs:
        padding = None if self.column is None else self.tokenizer.padding
        return TokenInputs(self.lengths[-1], self.tokenizer.size, padding)

    def describe(self) -> list[str]:
        lines = [f"tokenizer: {self.tokenizer.describe()}"]
        if self.column is not None:
            lengths = " or ".join(map(str, self.lengths))
            lines.append(f"text: column {quoted(self.column)}, padded to {lengths} tokens")
        return lines

    def encode_running(self, text: str) -> Tokens:
        return np.concatenate([np.zeros(0, np.int32), *self.encode_blocks([text])])

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[Tokens]:
        assert not isinstance(self.tokenizer, Words)  # the schema's cross-check refuses it
        return self.tokenizer.encode(blocks)

    def decode(self, tokens: Sequence[int]) -> str:
        assert not isinstance(self.tokenizer, Words)
        return self.tokenizer.decode(tokens)

    def encode_padded(self, texts: Sequence[str]) -> tuple[Tokens, int]:
        """A row for each text, and how many texts were too long for theirs."""
        length, cut = self.lengths[-1], 0
        inputs = np.full((len(texts), length), self.tokenizer.padding, dtype=np.int32)
        for row, (tokens, was_cut) in enumerate(self.tokenizer.encode_each(texts, length)):
            inputs[row, : len(tokens)] = tokens
            cut += was_cut
        return inputs, cut

    def buckets_of(self, inputs: Tokens) -> NDArray[np.int64]:
        """For each padded text, the shortest bucket that holds it."""
        real = inputs != self.tokenizer.padding
        exceeded = np.zeros(len(inputs), dtype=np.int64)
        for length in self.lengths[:-1]:
            exceeded += real[:, length:].any(axis=1)
        return np.array(self.lengths).take(exceeded)
