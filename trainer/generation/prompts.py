"""From a prompt to the tokens that a run's model goes on from, and from its tokens to text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, cast

from trainer.data import Preprocessing
from trainer.data.columns.chat import ChatFeatures
from trainer.data.columns.chat_template import ChatTemplate
from trainer.data.columns.chat_tokens import ChatEncoder
from trainer.data.columns.tokenizers import Characters, Pretrained
from trainer.data.columns.tokens import TextFeatures
from trainer.data.formats.conversations import ChatPrompt, Conversation
from trainer.data.sources import Source
from trainer.errors import InputError, refuse


@dataclass(frozen=True)
class Prompt:
    """The tokens of a text to continue, or of a conversation to answer."""

    tokens: list[int]
    is_chat: bool


def prompts_of(source: Source) -> Sequence[ChatPrompt]:
    """The conversations of a split of `data=chat`, each without its last answer."""
    return getattr(source, "prompts", ())


class Prompter:
    """What a run's tokenizer, template and model config say about writing."""

    keeps = "last"
    """Which tokens of a long prompt the model sees."""
    temperature = 0.8
    """For `generate.temperature=auto`."""

    def __init__(self, fitted: Preprocessing) -> None:
        self._features = cast(TextFeatures | ChatFeatures, fitted.features)
        self.tokenizer = cast(Characters | Pretrained, self._features.tokenizer)
        self.window: int = fitted.blueprint.get("window") or self._features.inputs.length
        """The most tokens that the model can see."""
        self._models_ends: list[int] | None = fitted.blueprint.get("ends")

    @cached_property
    def template(self) -> ChatTemplate | None:
        if isinstance(self._features, ChatFeatures):
            return self._features.template
        if isinstance(tokenizer := self.tokenizer, Pretrained) and tokenizer.template:
            return ChatTemplate(source=tokenizer.template, special=tokenizer.special)
        return None

    @property
    def takes_messages(self) -> bool:
        return self.template is not None

    def asking(self, text: str) -> Conversation:
        """Make a text a user's message. Raises `Malformed`."""
        return Conversation.of_text(text)

    @cached_property
    def ends(self) -> list[int]:
        """The tokens that end a text or an answer."""
        turns = self._features.ends if isinstance(self._features, ChatFeatures) else []
        ends = [*turns, self.tokenizer.end]
        if self._models_ends and isinstance(self.tokenizer, Pretrained):
            # A config's default may be an ordinary word of this tokenizer.
            added = self.tokenizer.backend.get_added_tokens_decoder()
            ends += [end for end in self._models_ends if end in added]
        return [end for end in dict.fromkeys(ends) if end is not None]

    @property
    def banned(self) -> list[int]:
        """The tokens that stand for no text."""
        fillers = {self.tokenizer.padding, self.tokenizer.unknown}
        return sorted(token for token in fillers if token is not None and token not in self.ends)

    def applies_template(self, text: str, setting: Literal["auto"] | bool) -> bool:
        """Whether `generate.template` makes a text a user's message."""
        if setting is True and self.template is None:
            raise refuse("generate.template", "The run has no chat template. Leave it out.")
        if setting != "auto" or isinstance(self._features, ChatFeatures):
            return bool(setting)
        if self.template is None or self._models_ends is None:
            return False
        # Many a base model has a template too, but was never taught to end a turn.
        try:
            turn_end = self.chat.ends[0]
        except InputError:
            return False
        return turn_end in self.ends and turn_end not in self.tokens_of(text)

    def ends_of(self, prompt: Prompt) -> frozenset[int]:
        return frozenset([*self.ends, *(self.chat.ends if prompt.is_chat else ())])

    def encode(self, given: str | Conversation, today: bool = False) -> Prompt:
        """Put a conversation through the template, or the start token before a text."""
        if isinstance(given, Conversation):
            return Prompt(self.chat.prompt_tokens(given, today), is_chat=True)
        tokens, start = self.tokens_of(given), self.tokenizer.start
        if start is not None and tokens[:1] != [start]:
            tokens.insert(0, start)
        return Prompt(tokens, is_chat=False)

    def tokens_of(self, text: str) -> list[int]:
        return [token for part in self.tokenizer.encode([text]) for token in part.tolist()]

    def decode(self, prompt: Prompt, added: Sequence[int]) -> str:
        """The text of the tokens that were added to a prompt."""
        decode = self._features.decode
        if prompt.is_chat:
            return decode(added)
        # Decoded alone, the first new token could lose the space before it.
        before = prompt.tokens[-self.window :]
        return decode([*before, *added])[len(decode(before)) :]

    @cached_property
    def chat(self) -> ChatFeatures:
        """The run's conversations, or those that a run on running text would have had."""
        if isinstance(self._features, ChatFeatures):
            return self._features
        if self.template is None:
            raise refuse("prompt", "The run has no chat template, so it only continues a text.")
        return ChatFeatures(
            tokenizer=self.tokenizer,
            template=self.template,
            ends=ChatEncoder(self.template, self.tokenizer).ends,
            lengths=[self.window],
            packed=False,
            paired=False,
        )
