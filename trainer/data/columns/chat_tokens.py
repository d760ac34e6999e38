"""From a conversation to tokens, and which of them are the assistant's.

An answer is what the template adds to the conversation's prompt, so it needs no marks of its own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Mask
from trainer.data.columns.chat_template import KEY, ChatTemplate
from trainer.data.columns.tokenizers import Characters, Pretrained, Tokens, code_points
from trainer.data.formats.conversations import (
    ASSISTANT,
    REASONING,
    USER,
    Conversation,
    Malformed,
    message,
)
from trainer.errors import refuse

END_OF_TEXT = "<|endoftext|>"
"""How a template spells the end token of a tokenizer of characters."""

# Put inside a special token that somebody typed. No checked text holds half of a character.
_TYPED = "\udc00"
_PROBE = "Ωprobe"
_WAY_OUT = f"Set {KEY}=plain, or name a template's file there."

Span = tuple[int, int]


@dataclass(frozen=True)
class TokenSequence:
    """Tokens that a model reads together."""

    tokens: Tokens
    trained: Mask
    """Which of them it learns to write."""


class ChatEncoder:
    """Applies a template and a tokenizer. Its methods raise `Malformed`."""

    def __init__(self, template: ChatTemplate, tokenizer: Characters | Pretrained) -> None:
        self.template = template
        self._splitter = (
            _Letters(tokenizer) if isinstance(tokenizer, Characters) else _Pieces(tokenizer)
        )
        self._added = _any_of([text for text in self._splitter.added if not text.isspace()])
        self._rendered: set[str] = set()
        self.typed = 0
        """How many conversations have held the text of a special token."""
        self.left_out: set[str] = set()
        """The optional parts of messages that the template has no place for."""

    @property
    def ends(self) -> list[int]:
        """The tokens that end an answer."""
        texts = (self._turn_end[0], self.template.special.get("eos_token"))
        added = self._splitter.added
        return list(dict.fromkeys(added[text] for text in texts if text in added))

    def prompt(self, conversation: Conversation, today: bool = False) -> Tokens:
        """The tokens after which the assistant answers."""
        self._check_rendered(conversation)
        text = self.template.render(self._escaped(conversation), True, today)
        return self._sequence(text, []).tokens

    def spell(self, tokens: list[int]) -> str:
        """The text of tokens, the special ones too."""
        return self._splitter.spell(tokens)

    def sequences(self, conversation: Conversation) -> list[TokenSequence]:
        """Encode each answer after the very prompt that generation would give it.

        That is one sequence, unless the template rewrites earlier turns as later ones come.
        """
        conversation = conversation.until(conversation.answers[-1] + 2)
        self._check_rendered(conversation.until(conversation.answers[-1] + 1))
        escaped = self._escaped(conversation)
        self.typed += escaped is not conversation
        texts: list[tuple[str, list[Span]]] = []
        for at in reversed(conversation.answers):
            try:
                text, start = self._turn(escaped, at)
            except Malformed:
                if texts and all(each["role"] != USER for each in conversation.messages[:at]):
                    continue  # a greeting, which the template takes only once a user has spoken
                raise
            if texts and (end := self._end_within(text, texts[-1][0])):
                texts[-1][1].append((start, end))
            else:
                texts.append((text, [(start, len(text))]))
        return [self._sequence(text, spans) for text, spans in reversed(texts)]

    def _turn(self, conversation: Conversation, at: int) -> tuple[str, int]:
        """The text up to the end of an answer, and where the answer starts."""
        render, before = self.template.render, conversation.until(at)
        text = render(conversation.until(at + 1))
        text += self._closing(conversation, at, text)
        if not at:
            return text, self._content_start(before, text)
        prompt = render(before, generation_prompt=True)
        start = _shared(prompt, text)
        if start == len(prompt) or start >= _shared(prompt, render(before)):
            return text, start
        # The answer has changed the prompt, as where only the last turn gets the system's text.
        start = self._content_start(before, text)
        start = start if prompt[-1:].isspace() else len(text[:start].rstrip())
        return prompt + text[start:], len(prompt)

    def _content_start(self, before: Conversation, text: str) -> int:
        other = replace(before, messages=[*before.messages, message(ASSISTANT, _PROBE)])
        return _shared(self.template.render(other), text)

    def _closing(self, conversation: Conversation, at: int, text: str) -> str:
        """What ends a turn, for a template that writes nothing to end it."""
        end, written = self._turn_end
        if written:
            return ""
        longer = self.template.render(conversation.until(at + 2))
        following = self._added.match(longer, len(text)) if longer.startswith(text) else None
        return following[0] if following else end

    @cached_property
    def _turn_end(self) -> tuple[str, bool]:
        """The token that ends an answer, and whether the template writes it after the last."""
        turns = [message(USER, "a"), message(ASSISTANT, _PROBE), message(USER, "b")]
        try:
            last, earlier = (
                self.template.render(Conversation(turns[:end])).partition(_PROBE) for end in (2, 3)
            )
        except Malformed as error:
            raise refuse(KEY, f"A plain question and its answer fail. {error} {_WAY_OUT}") from None
        if not last[1]:
            raise refuse(KEY, f"The chat template leaves out the assistant's answer. {_WAY_OUT}")
        if found := self._added.search(last[2]):
            return found[0], True
        found = self._added.match(earlier[2])
        if not (end := found[0] if found else self.template.special.get("eos_token")):
            raise refuse(KEY, f"The chat template has no token to end an answer. {_WAY_OUT}")
        return end, False

    def _end_within(self, text: str, later: str) -> int | None:
        """Where `text` ends in that of a later turn, if that begins with it."""
        if later.startswith(text):
            return len(text)
        # Some templates end the whole text with a token of its own, after the turn's.
        shorter = text.removesuffix(self.template.special.get("eos_token", ""))
        ended = shorter.rstrip().endswith(self._turn_end[0])
        return len(shorter) if ended and later.startswith(shorter) else None

    def _check_rendered(self, conversation: Conversation) -> None:
        """Refuse a kind of message that the template passes over. Each kind is tried once."""
        for kind, changed in _variations(conversation, self._rendered):
            # As a prompt too, since a system's text may be written only there.
            ends = {len(changed.messages), *changed.answers[-1:]} - {0}
            if all(self._same(conversation.until(end), changed.until(end)) for end in ends):
                if kind != REASONING:
                    raise Malformed(f"The chat template has no place for {kind}. {_WAY_OUT}")
                self.left_out.add(kind)
            self._rendered.add(kind)

    def _same(self, one: Conversation, other: Conversation) -> bool:
        waits = one.messages[-1]["role"] != ASSISTANT
        return self.template.render(one, waits) == self.template.render(other, waits)

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return _any_of([*self._splitter.special, self._turn_end[0]])

    def _escaped(self, conversation: Conversation) -> Conversation:
        """Mark the special tokens in its texts. The same object, if it has none."""

        def marked(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(lambda found: _TYPED + found[0], value)
            if isinstance(value, dict):
                return {marked(name): marked(item) for name, item in value.items()}
            return list(map(marked, value)) if isinstance(value, list) else value

        escaped = replace(
            conversation, messages=marked(conversation.messages), tools=marked(conversation.tools)
        )
        return conversation if escaped == conversation else escaped

    def _sequence(self, text: str, spans: list[Span]) -> TokenSequence:
        marks = np.array([found.start() for found in re.finditer(_TYPED, text)], dtype=np.int64)
        typed = marks - np.arange(len(marks))
        tokens, places = self._splitter.split(text.replace(_TYPED, ""), set(typed.tolist()))
        trained = np.zeros(len(tokens), dtype=np.bool_)
        for span in np.array(spans):
            start, end = span - np.searchsorted(marks, span)
            trained |= (places[:, 1] > start) & (places[:, 0] < end)
        trained[:1] = False  # nothing comes before it
        return TokenSequence(tokens, trained)


class _Letters:
    """Splits a text into characters, and the end token."""

    def __init__(self, tokenizer: Characters) -> None:
        assert tokenizer.end is not None
        self._tokenizer, self._end, self._numbers = tokenizer, tokenizer.end, tokenizer.numbers()
        self.added: dict[str, int] = {END_OF_TEXT: tokenizer.end}
        self.special = [END_OF_TEXT]

    def spell(self, tokens: list[int]) -> str:
        decode = self._tokenizer.decode
        return "".join(END_OF_TEXT if token == self._end else decode([token]) for token in tokens)

    def split(self, text: str, typed: set[int]) -> tuple[Tokens, NDArray[np.int64]]:
        tokens = self._numbers.take(code_points(text), mode="clip")
        kept = np.ones(len(text), dtype=np.bool_)
        for found in re.finditer(re.escape(END_OF_TEXT), text):
            if found.start() not in typed:
                tokens[found.start()], kept[found.start() + 1 : found.end()] = self._end, False
        return tokens[kept], np.flatnonzero(kept)[:, None] + np.array([0, 1])


class _Pieces:
    """Splits a text with a pretrained tokenizer."""

    def __init__(self, tokenizer: Pretrained) -> None:
        self._tokenizer = tokenizer.backend
        added = self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: at for at, token in added.items()}
        self.special = [token.content for token in added.values() if token.special]

    def spell(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def split(self, text: str, typed: set[int]) -> tuple[Tokens, NDArray[np.int64]]:
        """Each token and its place in the text. A special token at a `typed` place is text."""
        found = self._encode(self._tokenizer, text, 0)
        if typed:
            found = list(self._as_text(text, found, typed))
        table = np.array(found, dtype=np.int64).reshape(-1, 3)
        return table[:, 0].astype(np.int32), table[:, 1:]

    def _as_text(
        self, text: str, found: list[tuple[int, int, int]], typed: set[int]
    ) -> Iterator[tuple[int, int, int]]:
        """Encode again each stretch between two added tokens that has a typed one in it."""
        added = set(self.added.values())

        def is_typed(token: int, start: int, end: int) -> bool:
            return token in added and not typed.isdisjoint(range(start, end))

        kept = [at for at, each in enumerate(found) if each[0] in added and not is_typed(*each)]
        for before, after in pairwise([-1, *kept, len(found)]):
            stretch = found[before + 1 : after]
            if any(is_typed(*each) for each in stretch):
                start, end = stretch[0][1], stretch[-1][2]
                stretch = self._encode(self._without_added, text[start:end], start)
            yield from (*stretch, *found[after : after + 1])

    @cached_property
    def _without_added(self) -> Any:
        from tokenizers import Tokenizer

        bare = Tokenizer(self._tokenizer.model)
        bare.normalizer = self._tokenizer.normalizer
        bare.pre_tokenizer = self._tokenizer.pre_tokenizer
        return bare

    @staticmethod
    def _encode(tokenizer: Any, text: str, offset: int) -> list[tuple[int, int, int]]:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [(token, start + offset, end + offset) for token, (start, end) in pairs]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _shared(one: str, other: str) -> int:
    """The length of the start that two texts share."""
    if other.startswith(one):
        return len(one)
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other)
    )


def _variations(conversation: Conversation, known: set[str]) -> Iterator[tuple[str, Conversation]]:
    """For each kind of content that is not `known`, the conversation with other such content."""
    if conversation.tools and "tools" not in known:
        yield "tools", replace(conversation, tools=None)
    messages = conversation.messages
    for at, each in reversed(list(enumerate(messages))):
        changes: dict[str, dict[str, Any]] = {}
        if each["content"].strip():
            later = "later " if at and each["role"] == "system" else ""
            changes[f"a {later}message of the {each['role']}"] = {"content": _PROBE}
        if calls := each.get("tool_calls"):
            renamed = [call | {"function": call["function"] | {"name": _PROBE}} for call in calls]
            changes["tool calls"] = {"tool_calls": renamed}
        if each.get(REASONING) and at == len(messages) - 1:
            changes[REASONING] = dict.fromkeys((REASONING, "thinking"), _PROBE)
        for kind in (kind for kind in changes if kind not in known):
            changed = [*messages[:at], each | changes[kind], *messages[at + 1 :]]
            yield kind, replace(conversation, messages=changed)
