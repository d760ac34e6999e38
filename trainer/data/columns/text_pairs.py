"""Pairs of texts as tokens, and what is known of how well they match."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.cells import Mask
from trainer.data.columns.base import Features, LabelEncoder, Shown
from trainer.data.columns.tokenizers import Pretrained, Tokenizer, Tokens
from trainer.data.examples import LabelCells
from trainer.data.sources import Arrays
from trainer.data.statistics.drift import ValueProfile
from trainer.errors import refuse
from trainer.schema.data import DataSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, Inputs, Target, TokenInputs
from trainer.signature import Field as ExampleField
from trainer.wording import listing, printable, quoted

LONE_TEXT = "text"
"""The column of single texts to predict."""
_FINEST_BUCKET = 8


@dataclass(frozen=True)
class TextEncoder:
    """What a model asks of its texts, where the config leaves it open."""

    tokenizer: str = "words"
    context: int = 128
    lower_case: bool = False
    prefix: str = ""
    """Of scored pairs, whose two texts are alike."""
    query_prefix: str = ""
    document_prefix: str = ""


def bucket(size: int) -> int:
    """The length that a text is padded to: 8, 16, 24, 32, 48, 64, 96 and so on."""
    step = max(_FINEST_BUCKET, 2 ** (size.bit_length() - 2))
    return int(-(-max(size, 1) // step) * step)


class TextPairsFeatures(Features):
    """A tokenizer, and the columns that it reads. An example's tokens are `[T, texts]`."""

    type: Literal["text_pairs"] = "text_pairs"
    tokenizer: Tokenizer
    columns: list[str] = Field(min_length=2)
    """The first, the second, and any negatives."""
    prefixes: tuple[str, str] = ("", "")
    """Of the first text, and of the others."""
    context: int = Field(ge=1)
    longest: int = Field(ge=1)
    """The bucket of the longest training text. Later ones may fill the context."""

    @property
    def padding(self) -> int:
        """The tokenizer's own, or -1 if that also ends each text."""
        tokenizer = self.tokenizer
        frame = tokenizer.backend.encode("").ids if isinstance(tokenizer, Pretrained) else ()
        return -1 if tokenizer.padding in frame else tokenizer.padding

    @property
    def inputs(self) -> TokenInputs:
        return TokenInputs(self.context, self.tokenizer.size, self.padding)

    @property
    def fields(self) -> dict[str, ExampleField]:
        shape = self.context, len(self.columns)
        return {INPUTS: ExampleField(shape, "int32", padded=True, usual_length=self.longest)}

    def describe(self) -> list[str]:
        prefixes = " and ".join(map(quoted, self.prefixes))
        return [
            f"tokenizer: {self.tokenizer.describe()}",
            f"texts: {listing(self.columns)}, of up to {self.context:,} tokens",
            *[f"prefixes: {prefixes}"] * any(self.prefixes),
        ]

    def tokenize(self, texts: Sequence[str], side: int) -> tuple[list[Tokens], int]:
        """Tokenize the texts of the column of that number, and count those that were cut."""
        prefixed = [self.prefixes[min(side, 1)] + text for text in texts]
        found = list(self.tokenizer.encode_each(prefixed, self.context))
        return [tokens for tokens, _ in found], sum(was_cut for _, was_cut in found)

    def lengths(self, sides: Sequence[Sequence[Tokens]]) -> NDArray[np.int64]:
        """For each example, the shortest bucket that holds all its texts."""
        sizes = (max(map(len, texts)) for texts in zip(*sides, strict=True))
        return np.array([min(bucket(size), self.context) for size in sizes], np.int64)

    def padded(self, sides: Sequence[Sequence[Tokens]], length: int) -> Tokens:
        inputs = np.full((len(sides[0]), length, len(sides)), self.padding, np.int32)
        for side, texts in enumerate(sides):
            for row, tokens in enumerate(texts):
                inputs[row, : len(tokens), side] = tokens
        return inputs

    def show(self, examples: Arrays) -> Shown:
        padding, sides = self.padding, examples[INPUTS].transpose(2, 0, 1)
        return [
            (name, [self.tokenizer.decode(row[row != padding].tolist()) for row in tokens])
            for name, tokens in zip(self.columns, sides, strict=False)
        ]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        old: Any = earlier.tokenizer
        tokenizer = self.tokenizer
        tokenizer = old.extended_by(tokenizer) if old.type == tokenizer.type else tokenizer
        return self.model_copy(update={"tokenizer": tokenizer})

    def differences(self, earlier: Self) -> Iterator[str]:
        if not set(earlier.token_names()) <= set(self.token_names()):
            yield f"It read {earlier.tokenizer.describe()}, and not {self.tokenizer.describe()}."

    def token_names(self) -> list[Hashable]:
        return self.tokenizer.token_names()


class PairLabel(LabelEncoder):
    """How well a pair matches.

    The target is its score, scaled so that the training pairs' go from 0 to 1. Where every pair
    matches, it has a number for each text, which equal texts share, or -1 for an absent negative.
    """

    type: Literal["similarity"] = "similarity"
    column: str | None = None
    """That of the scores, if there are any."""
    texts: int = 2
    """In an example."""
    lowest: float = 0.0
    span: float = Field(default=1.0, gt=0)
    profile: ValueProfile | None = None

    @property
    def column_names(self) -> list[str]:
        return [self.column] if self.column else []

    def read(self, cells: LabelCells) -> tuple[NDArray[Any], Mask]:
        way_out = ": a score is higher for a better match"
        scores = cells.numbers.read(cells.column, way_out)
        return scores, ~np.isnan(scores)

    def fit(self, labels: NDArray[Any], request: LabelRequest) -> Self:
        if self.column is None:
            return self
        if not (span := float(np.ptp(labels))):
            raise refuse(
                "data.label",
                f"Every training pair has the score {labels[0]:g}. If they all match, list "
                f"{quoted(self.column)} in data.ignore.",
            )
        found = {"lowest": float(labels.min()), "span": span, "profile": ValueProfile.fit(labels)}
        return self.model_copy(update=found)

    def encode(self, labels: NDArray[Any]) -> NDArray[Any]:
        return ((labels - self.lowest) / self.span).astype(np.float32) if self.column else labels

    def mismatch(self, labels: NDArray[Any], series: bool) -> str | None:
        return self.profile.mismatch(labels, series) if self.profile else None

    def target(self, inputs: Inputs) -> Target:
        shape = () if self.column else (self.texts,)
        return Target(self.type, shape=shape, mean=self.lowest, scale=self.span)

    def describe(self) -> str:
        if self.column is None:
            return "none: every pair matches"
        return f"{printable(self.column)} ({self.lowest:.6g} to {self.lowest + self.span:.6g})"

    def show(self, target: NDArray[Any]) -> str | None:
        return f"{target * self.span + self.lowest:.6g}" if self.column else None
