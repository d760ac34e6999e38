"""The prompt of an encoder-decoder as inputs, and its answer as the label."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from trainer.data.columns.base import Features, Shown
from trainer.data.columns.tokenizers import Pretrained, Tokens
from trainer.data.columns.tokens import NextToken
from trainer.data.sources import Arrays
from trainer.schema.data import DataSpec
from trainer.signature import INPUTS, TARGET, TokenInputs
from trainer.signature import Field as ExampleField
from trainer.wording import quoted


class Seq2SeqFeatures(Features):
    """A tokenizer, and how a row becomes the encoder's input."""

    type: Literal["seq2seq"] = "seq2seq"
    tokenizer: Pretrained
    prompt: str | None
    """A template, as in `data.prompt`. None if the columns have usual names."""
    context: int
    """The most tokens of a prompt, and of an answer."""
    longest: int
    """Of the prompts of the training split."""

    @property
    def inputs(self) -> TokenInputs:
        return TokenInputs(self.longest, self.tokenizer.size, None)

    @property
    def fields(self) -> dict[str, ExampleField]:
        return {INPUTS: ExampleField((self.longest,), "int32", padded=True)}

    @property
    def file_type(self) -> str:
        return "chat"

    @cached_property
    def _backend(self) -> Any:
        return self.tokenizer.for_plain_text()

    def prompt_tokens(self, text: str) -> Tokens:
        """Tokenize a whole prompt, framed as in pretraining."""
        return np.array(self._backend.encode(text).ids, np.int32)

    def answer_tokens(self, text: str) -> Tokens:
        """Tokenize a whole answer, and end it. What it starts with is the model's matter."""
        tokens = self._backend.encode(text, add_special_tokens=False).ids
        return np.array([*tokens, self.tokenizer.end], np.int32)

    def cut_prompt(self, tokens: Sequence[int] | Tokens) -> Tokens:
        """Keep the start of a long prompt, and the tokens that close every prompt."""
        if len(tokens) <= self.context:
            return np.asarray(tokens, np.int32)
        closing = self._backend.encode("a").special_tokens_mask[::-1].index(0)
        kept = [*tokens[: self.context - closing], *tokens[len(tokens) - closing :]]
        return np.array(kept, np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def describe(self) -> list[str]:
        prompt = f"{quoted(self.prompt)}, " if self.prompt else ""
        return [
            f"tokenizer: {self.tokenizer.describe()}",
            f"prompt: {prompt}of at most {self.context:,} tokens",
        ]

    def show(self, examples: Arrays) -> Shown:
        return [
            (title, [self.decode(row[row >= 0].tolist()) for row in examples[name]])
            for title, name in (("prompt", INPUTS), ("answer", TARGET))
        ]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        return self  # it was fitted with the earlier run's tokenizer

    def differences(self, earlier: Self) -> Iterator[str]:
        if earlier.tokenizer.definition != self.tokenizer.definition:
            yield f"It read {earlier.tokenizer.describe()}, and not {self.tokenizer.describe()}."

    def token_names(self) -> list[Hashable]:
        return self.tokenizer.token_names()


class WrittenLabel(NextToken):
    """The text that an encoder-decoder is to write."""

    type: Literal["seq2seq"] = "seq2seq"  # type: ignore[assignment]

    def describe(self) -> str:
        return f"an answer, in {self.vocabulary:,} kinds of token"
