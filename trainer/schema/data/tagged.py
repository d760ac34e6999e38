"""`data=tagged`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Conflict, DataClues, RunFacts, Suitability, Text, Whole
from trainer.schema.data.base import ALL_FOLDS, BaseDataSpec
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.data.text import MAX_CONTEXT
from trainer.schema.data.text_pairs import TextPairsSpec

USUAL_CONTEXT = 512


class TaggedSpec(ReadingSpec, BaseDataSpec):
    """Sentences with a tag for each word: CoNLL, or a table with lists of tokens and of tags."""

    type: Literal["tagged"] = "tagged"

    tokens: Text | None = None
    """The column of words. By default `tokens` or `words`, or in CoNLL the first."""

    label: Text | None = None
    """The column of tags. By default one such as `ner_tags`, in CoNLL the last that marks
    entities or else the last, and in CoNLL-U `upos`. CoNLL has `column_1` and so on."""

    tag_names: list[Text] = Field(default_factory=list)
    """What tags that are numbers stand for, from 0: `[O,B-PER,I-PER]`. A Parquet file of the
    `datasets` library has its own."""

    tokenizer: Text = "auto"
    """A Hugging Face tokenizer: a name, a folder or a `tokenizer.json`.

    `auto` is a `huggingface` model's own, or else each word with its shape and its ending.
    """

    context: Annotated[Whole, Field(ge=3, le=MAX_CONTEXT)] | Auto = "auto"
    """The most tokens that the model reads at a time. A longer sentence is read in parts.

    `auto` is 512, as far as the model allows.
    """

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if data.task == "tagging" or data.model == "tagger" or data.has_key_only_of(cls):
            return Suitability.IMPLIED
        may_be = data.task == "auto" and data.keys.issubset(cls.model_fields)
        is_tagged = may_be and not TextPairsSpec.suitability(data) and data.tagged_words
        return Suitability.RECOGNIZED if is_tagged else Suitability.NONE

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if self.tokenizer in ("characters", "words"):
            yield Conflict("data.tokenizer", "It is for data=text. Use auto.")
        if self.fold == ALL_FOLDS:
            reason = "A tagger is no mean over folds. Sweep: -m data.folds=5 data.fold=0,1,2,3,4."
            yield Conflict("data.fold", reason)
        if len(set(self.tag_names)) < len(self.tag_names):
            yield Conflict("data.tag_names", "It has a name twice. Give each number its own.")
