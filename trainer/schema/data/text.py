"""`data=text`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, Text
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
