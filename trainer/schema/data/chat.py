"""`data=chat`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import (
    Auto,
    Conflict,
    DataClues,
    PathText,
    RunFacts,
    Suitability,
    Text,
    Whole,
)
from trainer.schema.data.mix import MixableSpec
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.data.tagged import TaggedSpec
from trainer.schema.data.text import MAX_CONTEXT


class ChatSpec(ReadingSpec, MixableSpec):
    """Conversations, prompts with answers, or pairs of a better and a worse answer, in a table."""

    type: Literal["chat"] = "chat"

    prompt: Text | None = None
    """The user's turn: a column, or a template such as `'Q: {question}'`. By default it is told
    from the columns."""

    response: Text | None = None
    """The assistant's answer: a column or a template."""

    label: Text | None = None
    """Another name for `response`."""

    chosen: Text | None = None
    """The better answer of a pair: a column or a template."""

    rejected: Text | None = None
    """The worse answer of a pair: a column or a template."""

    system: Text | None = None
    """The system prompt of a conversation that has none: a column, a template or plain text."""

    tokenizer: Text = "auto"
    """`characters`, or a Hugging Face tokenizer: a name, a folder or a `tokenizer.json`.

    `auto` is that of `model.init_from`, or a `huggingface` model's own, or else `characters`.
    """

    template: Literal["auto", "plain"] | PathText = "auto"
    """The chat template: `plain`, or a Jinja file. It is saved with the run.

    `auto` is that of `model.init_from`, or the tokenizer's own, or else `plain`.
    """

    context: Annotated[Whole, Field(ge=2, le=MAX_CONTEXT)] | Auto = "auto"
    """The tokens in a row. A longer conversation loses its end. For `seq2seq`, those of each side.

    `auto` holds every training conversation of up to 1,024 tokens and 99% of all, as far as the
    model allows.
    """

    pack: Auto | bool = "auto"
    """Fill each row with several conversations, which do not see each other.

    `auto` packs unless there is a `data.weight`, or the model cannot keep conversations apart.
    """

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if data.has_key_only_of(cls):
            return Suitability.IMPLIED
        is_chat = data.conversations and not TaggedSpec.suitability(data)
        return Suitability.RECOGNIZED if is_chat else Suitability.NONE

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if self.tokenizer == "words":
            reason = "words drops case and spacing, so it cannot write text. Use characters."
            yield Conflict("data.tokenizer", reason)
        if self.response and self.label:
            reason = "It is another name for data.response. Give one of the two."
            yield Conflict("data.label", reason, ("data.response",))
        if (self.response or self.label) and (self.chosen or self.rejected):
            reason = "A row has one answer, or data.chosen and data.rejected. Give one of the two."
            yield Conflict("data.response", reason, ("data.chosen", "data.rejected"))
