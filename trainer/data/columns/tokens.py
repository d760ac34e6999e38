"""Text as tokens: as the inputs, and as the target of a language model."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.columns.base import Features, LabelEncoder, Shown
from trainer.data.columns.tokenizers import Tokenizer, Tokens, Words
from trainer.data.sources import Arrays, Rows, Source
from trainer.schema.data import DataSpec
from trainer.signature import INPUTS, TARGET, Inputs, Target, TokenInputs
from trainer.signature import Field as ExampleField
from trainer.wording import quoted

# A batch is as long as its longest text, so the buckets that count lie among the long ones.
_BUCKET_QUANTILES = (0.9, 0.99, 1.0)
_GROUPED_QUANTILES = (0.25, 0.5, 0.75, *_BUCKET_QUANTILES)
_BUCKET_MULTIPLE = 8
_MOST_COUNTED = 2**23
_MOST_DRAWN = 2**12
_MOST_SHOWN = 512


def bucket_lengths(sizes: Sequence[int], most: int, grouped: bool = False) -> list[int]:
    """The few lengths to pad to, for texts of these numbers of tokens."""
    quantiles = _GROUPED_QUANTILES if grouped else _BUCKET_QUANTILES
    bounds = np.quantile(sizes, quantiles, method="higher").clip(min=1)
    rounded = -(-bounds // _BUCKET_MULTIPLE) * _BUCKET_MULTIPLE
    return sorted(set(rounded.clip(max=most).tolist()))


class TextFeatures(Features):
    """A tokenizer, and the lengths that its tokens are cut or padded to."""

    type: Literal["text"] = "text"
    tokenizer: Tokenizer
    lengths: list[int] = Field(min_length=1)
    """The buckets: the lengths that a batch can have, ascending."""
    column: str | None = None
    """The table's column of texts. None for a language model."""
    grouped: bool = False
    """Whether texts of like lengths train together."""
    documents: bool = False
    """Whether a language model reads documents, and not one running text."""

    @property
    def inputs(self) -> TokenInputs:
        padding = None if self.column is None else self.tokenizer.padding
        return TokenInputs(self.lengths[-1], self.tokenizer.size, padding)

    @property
    def fields(self) -> dict[str, ExampleField]:
        inputs = self.inputs
        return {INPUTS: ExampleField(inputs.shape, inputs.dtype, inputs.padding is not None)}

    def describe(self) -> list[str]:
        lines = [f"tokenizer: {self.tokenizer.describe()}"]
        if self.column is not None:
            lengths = " or ".join(map(str, self.lengths))
            lines.append(f"text: column {quoted(self.column)}, padded to {lengths} tokens")
        return lines

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[Tokens]:
        assert not isinstance(self.tokenizer, Words)  # the schema's cross-check refuses it
        return self.tokenizer.encode(blocks)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def encode_padded(self, texts: Sequence[str]) -> tuple[Tokens, int]:
        """Tokenize each text into a padded row, and count those that were cut."""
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

    def show(self, examples: Arrays) -> Shown:
        padding = self.inputs.padding
        rows = ([token for token in row if token != padding] for row in examples[INPUTS].tolist())
        return [("text", [self.decode(tokens[:_MOST_SHOWN]) for tokens in rows])]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        old: Any = earlier.tokenizer
        if old.type != self.tokenizer.type:
            return self
        return self.model_copy(update={"tokenizer": old.extended_by(self.tokenizer)})

    def differences(self, earlier: Self) -> Iterator[str]:
        if not set(earlier.token_names()) <= set(self.token_names()):
            yield f"It read {earlier.tokenizer.describe()}, and not {self.tokenizer.describe()}."

    def token_names(self) -> list[Hashable]:
        return self.tokenizer.token_names()


class NextToken(LabelEncoder):
    """A language model's label. It is read from no cell, but cut from the text with the inputs."""

    type: Literal["language_model"] = "language_model"
    vocabulary: int

    def for_inputs(self, inputs: Inputs) -> Self:
        assert isinstance(inputs, TokenInputs)
        return self.model_copy(update={"vocabulary": inputs.vocabulary})

    def count(self, train: Source) -> list[int]:
        # Even pieces of a long text tell its tokens' frequencies well enough.
        context = train.fields[TARGET].shape[0]
        rows: Rows = slice(None, None, 1 + len(train) * context // _MOST_COUNTED)
        if train.order:
            count = min(len(train), _MOST_COUNTED // context, _MOST_DRAWN)
            rows = np.sort(train.order(0, np.arange(count)))
        tokens = train.take(rows)[TARGET]
        return list(map(int, np.bincount(tokens[tokens >= 0], minlength=self.vocabulary)))

    def target(self, inputs: Inputs) -> Target:
        return Target(self.type, shape=inputs.shape, vocabulary=self.vocabulary)

    def describe(self) -> str:
        return f"the next token, of {self.vocabulary:,}"
