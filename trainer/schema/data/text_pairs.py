"""`data=text_pairs`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Conflict, Count, DataClues, RunFacts, Suitability, Text
from trainer.schema.data.base import BaseDataSpec
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.data.text import MAX_CONTEXT, TextSpec


class TextPairsSpec(ReadingSpec, BaseDataSpec):
    """Two texts in each row of a table: they match, or a score says how well."""

    type: Literal["text_pairs"] = "text_pairs"

    first: Text | None = None
    """The column of the first texts, or queries. By default it is told from the columns."""

    second: Text | None = None
    """The column of the second texts, or documents."""

    label: Text | None = None
    """The column of scores, higher for a better match. By default one with a usual name, such as
    `score`. Without one, every pair matches."""

    negatives: list[Text] | Auto = "auto"
    """Columns of texts that do not match the first. `auto` is `negative`, `negative_1`, etc."""

    ignore: list[Text] = Field(default_factory=list)
    """Columns that are not to be taken for texts or scores."""

    first_prefix: str | None = None
    """Put before each first text, as in `'query: '`. By default the model's own prompt."""

    second_prefix: str | None = None
    """Put before each second text and each negative."""

    tokenizer: Text = "auto"
    """`characters`, `words`, or a Hugging Face tokenizer: a name, a folder or a `tokenizer.json`.

    `auto` is a `huggingface` model's own, or else `words`.
    """

    context: Annotated[Count, Field(le=MAX_CONTEXT)] | Auto = "auto"
    """The most tokens in a text. `auto` is a `huggingface` model's own limit, or else 128."""

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if data.task == "similarity" or data.has_key_only_of(cls):
            return Suitability.IMPLIED
        may_be = data.task == "auto" and data.keys.issubset(cls.model_fields)
        if not (may_be and data.text_pairs):
            return Suitability.NONE
        is_other = data.conversations or TextSpec.suitability(data) == Suitability.BEST
        return Suitability.NONE if is_other else Suitability.RECOGNIZED

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if bool(self.first) != bool(self.second):
            key, other = ("data.second", "data.first")[:: 1 if self.first else -1]
            yield Conflict(key, f"{other} is set. Name the other column of texts too.", (other,))
        if self.fold == "all":
            reason = "The vectors of different models have no mean. Sweep over the folds instead."
            yield Conflict("data.fold", reason)
