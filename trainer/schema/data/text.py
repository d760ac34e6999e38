"""`data=text`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Conflict, Count, DataClues, RunFacts, Suitability, Text
from trainer.schema.data.base import HeldOut
from trainer.schema.data.mix import MixableSpec
from trainer.schema.data.reading import ReadingSpec

MAX_CONTEXT = 2**15


class TextSpec(ReadingSpec, MixableSpec):
    """A text or documents for a language model, or with `label` a table of texts to classify."""

    type: Literal["text"] = "text"

    valid: HeldOut = None  # type: ignore[assignment]
    """The validation set: a fraction (0 for none) or a path. By default 0.2, but of documents at
    most about half a million tokens, or their own validation files."""

    test: HeldOut = None  # type: ignore[assignment]
    """The test set, scored once: a fraction or a path. By default the documents' own test files."""

    label: Text | None = None
    """The table's column to predict. Without it, the label is each next token."""

    text: Text | None = None
    """The column of texts. By default the one with the longest cells, or with no `label` one with
    a usual name, such as `text` or `content`."""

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
        """Whether it names no column, and so is for a language model under any task."""
        return self.label is None and self.text is None

    def models_language(self, needs_label: bool) -> bool:
        """Whether its examples are windows. A task that needs no label takes a column's rows."""
        return self.label is None and (self.text is None or needs_label)

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        is_text = (data.name.endswith(".txt") and not data.folder) or data.columns == {"text"}
        is_corpus = (is_text or data.model in ("gpt", "decoder")) and not data.labelled
        return Suitability.BEST if is_corpus else Suitability.POSSIBLE

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        label, is_corpus = ("data.label",), self.models_language(run.needs_label)
        if is_corpus and self.tokenizer == "words":
            reason = "words drops case and spacing, so it cannot write text. Use characters."
            yield Conflict("data.tokenizer", reason, label)
        if not is_corpus and self.mix:
            yield Conflict(
                "data.mix", "It is for a language model, which has no data.label.", label
            )
        if not is_corpus and self.stride != "auto":
            reason = "It is for a language model, which has no data.label."
            yield Conflict("data.stride", reason, label)
        elif self.stride != "auto" and self.stride > self.context:
            reason = f"Above data.context={self.context}, it would skip some of the text."
            yield Conflict("data.stride", reason, ("data.context",))
