"""Sentences of words as the inputs: their tokens, in windows that the model can read."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from trainer.data.columns.base import Features, Shown
from trainer.data.columns.tokenizers import Pretrained
from trainer.data.columns.word_pieces import PretrainedPieces, WordTraits
from trainer.data.sources import Arrays
from trainer.errors import refuse
from trainer.schema.data import DataSpec
from trainer.signature import INPUTS, WORD_STARTS, TokenInputs
from trainer.signature import Field as ExampleField
from trainer.wording import quoted


class Window(NamedTuple):
    """Some whole words of a sentence, which the model reads at once."""

    tokens: list[int]
    starts: list[int]
    """The place of each word's first token."""


class SentenceFeatures(Features):
    """A tokenizer, and the most tokens of a window."""

    type: Literal["tagged"] = "tagged"
    column: str
    """That of the words."""
    tokenizer: Annotated[WordTraits | Pretrained, Field(discriminator="type")]
    context: int = Field(ge=1)

    @property
    def inputs(self) -> TokenInputs:
        return TokenInputs(self.context, self.tokenizer.size, self.tokenizer.padding)

    @property
    def fields(self) -> dict[str, ExampleField]:
        kinds = {INPUTS: self.inputs.dtype, WORD_STARTS: "bool"}
        return {name: ExampleField((self.context,), kind, True) for name, kind in kinds.items()}

    def describe(self) -> list[str]:
        return [f"words: column {quoted(self.column)}", f"tokenizer: {self.tokenizer.describe()}"]

    @cached_property
    def _cutter(self) -> WordTraits | PretrainedPieces:
        tokenizer = self.tokenizer
        return tokenizer if isinstance(tokenizer, WordTraits) else PretrainedPieces(tokenizer)

    def windows(self, words: Sequence[str]) -> list[Window]:
        """Tokenize a sentence. A long one is cut between words, into parts of about one size."""
        cutter = self._cutter
        before, after = ([], []) if isinstance(cutter, WordTraits) else cutter.frame
        if (room := self.context - len(before) - len(after)) < 1:
            raise refuse("data.context", "The tokenizer's own tokens would fill it.")
        pieces = [tokens[:room] for tokens in cutter.pieces(words)]
        total = sum(map(len, pieces))
        enough = total / max(1, -(-total // room))
        found = [Window([*before], [])]
        for tokens in pieces:
            size = len(found[-1].tokens) - len(before)
            if size >= enough or size + len(tokens) > room:
                found.append(Window([*before], []))
            found[-1].starts.append(len(found[-1].tokens))
            found[-1].tokens.extend(tokens)
        return [Window(tokens + after, starts) for tokens, starts in found]

    def show(self, examples: Arrays) -> Shown:
        rows = (
            [t for t in row if t != self.tokenizer.padding] for row in examples[INPUTS].tolist()
        )
        return [("words", list(map(self.tokenizer.decode, rows)))]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        old: Any = earlier.tokenizer
        if old.type != self.tokenizer.type:
            return self
        tokenizer = old.extended_by(self.tokenizer)
        return type(self)(column=self.column, tokenizer=tokenizer, context=self.context)

    def differences(self, earlier: Self) -> Iterator[str]:
        if not set(earlier.token_names()) <= set(self.token_names()):
            yield f"It read other tokens: {earlier.tokenizer.describe()}."

    def token_names(self) -> list[Hashable]:
        return self.tokenizer.token_names()
