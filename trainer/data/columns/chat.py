"""Conversations as inputs, and the label of pairs of answers."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from trainer.data.cells import Mask
from trainer.data.columns.base import Features, LabelEncoder, Shown
from trainer.data.columns.chat_template import ChatTemplate
from trainer.data.columns.chat_tokens import ChatEncoder
from trainer.data.columns.tokenizers import Characters, Pretrained, Tokens
from trainer.data.formats.conversations import Conversation, Malformed
from trainer.data.sources import Arrays
from trainer.errors import refuse
from trainer.schema.data import DataSpec
from trainer.signature import INPUTS, POSITIONS, TARGET, Inputs, Target, TokenInputs
from trainer.signature import Field as ExampleField
from trainer.wording import printable

_MOST_SHOWN = 512


@dataclass(frozen=True)
class ChatModel:
    """What the model of a new run means for the encoding of its conversations."""

    name: str | None = None
    """Of a pretrained model, whose tokenizer and template are the default."""
    earlier: Features | None = None
    """Those of the run that it starts from, which come before the pretrained model's."""
    longest: int | None = None
    """The most tokens that it reads at a time."""
    fixed_length: bool = False
    """Whether its weights fit rows of `longest` tokens only."""
    can_pack: bool = True
    encoder_decoder: bool = False
    """Whether it reads a prompt apart from its answer, and so the task is `seq2seq`."""


class ChatFeatures(Features):
    """A tokenizer and a chat template, and the rows that conversations are put in."""

    type: Literal["chat"] = "chat"
    tokenizer: Annotated[Characters | Pretrained, Field(discriminator="type")]
    template: ChatTemplate
    ends: list[int]
    """The tokens that end an answer."""
    lengths: list[int] = Field(min_length=1)
    """The lengths that a batch can have, ascending. Packed rows have one."""
    packed: bool
    paired: bool
    """Whether a last axis holds the conversations with the chosen and the rejected answer."""

    @property
    def inputs(self) -> TokenInputs:
        return TokenInputs(self.lengths[-1], self.tokenizer.size, None, packed=self.packed)

    @property
    def fields(self) -> dict[str, ExampleField]:
        length = self.lengths[-1]
        tokens = ExampleField((length, 2) if self.paired else (length,), "int32", not self.packed)
        if self.packed:
            return {INPUTS: tokens, POSITIONS: ExampleField((length,), "int32")}
        return {INPUTS: tokens}

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(self.template, self.tokenizer)

    def describe(self) -> list[str]:
        lengths = " or ".join(f"{length:,}" for length in self.lengths)
        return [
            f"tokenizer: {self.tokenizer.describe()}",
            f"chat template: {printable(self.template.origin)}",
            f"conversations: {'packed in' if self.packed else 'padded to'} {lengths} tokens",
        ]

    def prompt_tokens(self, conversation: Conversation, today: bool = False) -> list[int]:
        """The tokens after which the assistant answers.

        A template that writes the date gets a fixed one, as in training, or else that of `today`.
        """
        try:
            return list(map(int, self.encoder.prompt(conversation, today)))
        except Malformed as error:
            raise refuse("prompt", str(error)) from None

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of tokens, without the special ones."""
        return self.tokenizer.decode(tokens)

    def marked(self, tokens: Tokens, trained: Mask) -> str:
        """Spell tokens out, the special ones too, with the trained ones in double brackets."""
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        texts = [self.encoder.spell(part.tolist()) for part in np.split(tokens, edges)]
        return "".join(f"[[{text}]]" if at % 2 else text for at, text in enumerate(texts))

    def show(self, examples: Arrays) -> Shown:
        """The start of each row's first conversation. Of a pair it is the chosen side."""
        texts = []
        for row in range(len(examples[INPUTS])):
            tokens, targets = examples[INPUTS][row], examples[TARGET][row]
            if self.paired:
                tokens, targets = tokens[:, 0], targets[:, 0]
            if self.packed:
                targets = targets[np.cumsum(examples[POSITIONS][row] == 0) == 1]
            last = np.flatnonzero(targets >= 0)[-1]
            whole = np.append(tokens[: last + 1], targets[last])
            trained = np.append(False, targets[: last + 1] >= 0)
            texts.append(self.marked(whole[:_MOST_SHOWN], trained[:_MOST_SHOWN]))
        return [("text", texts)]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        return self  # it was fitted with the earlier run's tokenizer and template

    def differences(self, earlier: Features) -> Iterator[str]:
        if not set(earlier.token_names()) <= set(self.token_names()):
            yield f"It read other tokens than these {self.tokenizer.describe()}."

    def token_names(self) -> list[Hashable]:
        return self.tokenizer.token_names()


class Preference(LabelEncoder):
    """The label of a pair: the tokens of both answers, of which the first is the better."""

    type: Literal["preference"] = "preference"
    vocabulary: int = 0

    def for_inputs(self, inputs: Inputs) -> Self:
        assert isinstance(inputs, TokenInputs)
        return self.model_copy(update={"vocabulary": inputs.vocabulary})

    def target(self, inputs: Inputs) -> Target:
        return Target(self.type, shape=(*inputs.shape, 2), vocabulary=self.vocabulary)

    def describe(self) -> str:
        return "the chosen answer, over the rejected one"
