"""`data=text`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Conflict, Count, DataClues, RunFacts, Suitability, Text
from trainer.schema.data.base import BaseDataSpec
from trainer.schema.data.reading import ReadingSpec

MAX_CONTEXT = 2**15


class TextSpec(ReadingSpec, BaseDataSpec):
    """A text file for a language model, or with `label` a table of texts to classify."""

    type: Literal["text"] = "text"

    label: Text | None = None
    """The table's column to predict. Without it, the label is each next token of a text file."""

    text: Text | None = None
    """The table's column of texts. By default, the one with the longest cells."""

    tokenizer: Text = "auto"
    """`characters`, `words`, or a Hugging Face tokenizer: a name, a folder or a `tokenizer.json`.

    `auto` is a `huggingface` model's own, or else `words` with a label and `characters` without.
    """

    context: Annotated[Count, Field(le=MAX_CONTEXT)] = 128
    """The most tokens in an example. A table's longer texts are cut."""

    stride: Count | Auto = "auto"
    """Tokens between the starts of a language model's training examples. `auto` is `context`."""

    @property
    def running(self) -> bool:
        """Whether it is one running text for a language model, and no table."""
        return self.label is None and self.text is None

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        is_corpus = data.name.endswith(".txt") and not data.folder and not data.labelled
        return Suitability.BEST if is_corpus else Suitability.POSSIBLE

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        label, is_corpus = ("data.label",), self.running
        if self.label is None and self.text is not None and run.needs_label:
            yield Conflict("data.label", "data.text names a table's column. Name its label too.")
        if is_corpus and self.tokenizer == "words":
            reason = "words drops case and spacing, so it cannot write text. Use characters."
            yield Conflict("data.tokenizer", reason, label)
        if is_corpus and self.split_seed:
            reason = "It has no use here: a language model holds out the end of its text."
            yield Conflict("data.split_seed", reason, label)
        if not is_corpus and self.stride != "auto":
            reason = "It is for a language model, which has no data.label."
            yield Conflict("data.stride", reason, label)
        elif self.stride != "auto" and self.stride > self.context:
            reason = f"Above data.context={self.context}, it would skip some of the text."
            yield Conflict("data.stride", reason, ("data.context",))
