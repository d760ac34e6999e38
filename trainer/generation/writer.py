"""A language model that answers prompts with text."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.generation.caches import CachedTexts, cache_for
from trainer.generation.decoding import Finish, Order, TokenGenerator
from trainer.generation.prompts import Prompt, Prompter
from trainer.generation.seq2seq import EncoderDecoderTexts, Seq2SeqPrompter
from trainer.runtime.calling import Forward
from trainer.schema.generate import GenerateSpec
from trainer.tasks import Task
from trainer.tasks.wiring import without_label

Progress = Callable[[int], None]
"""Is told how many more prompts are answered."""
_GREEDY = GenerateSpec(temperature=0, batch_size=64)


class Answer(NamedTuple):
    """What the model wrote, or a piece of it."""

    text: str
    finish: Finish | None
    """None for all pieces but the last."""
    tokens: int
    """How many it has written."""


class Writer:
    """Answers prompts. It has a key-value cache if `model` is a module of a `kind` that has one."""

    def __init__(
        self,
        prompter: Prompter,
        kind: str,
        model: Forward,
        task: Task,
        device: torch.device,
        window: int | None = None,
    ) -> None:
        self.prompter = prompter
        vocabulary = prompter.tokenizer.size
        self.window = room = window or prompter.window
        cache: Callable[[], CachedTexts] | None = None
        if isinstance(prompter, Seq2SeqPrompter):
            cache = partial(EncoderDecoderTexts, model, vocabulary, device)
            room = prompter.answer_window
        elif isinstance(model, nn.Module):
            cache = cache_for(kind, model, vocabulary, device)

        def next_logits(tokens: Tensor) -> Tensor:
            with without_label(task, "predict"):
                return task.next_logits(model, tokens)

        self.generator = TokenGenerator(next_logits, cache, room, device)

    def answers(
        self, prompts: Sequence[Prompt], spec: GenerateSpec, progress: Progress | None = None
    ) -> list[Answer]:
        orders = [self._order(prompt, spec, spec.tokens) for prompt in prompts]
        return self._complete(prompts, orders, spec.batch_size, progress)

    def greedy(
        self, prompts: Sequence[Prompt], limits: Sequence[int], progress: Progress | None = None
    ) -> list[str]:
        """Answer each prompt with the likeliest tokens, up to its own number of them."""
        orders = [self._order(p, _GREEDY, most) for p, most in zip(prompts, limits, strict=True)]
        answers = self._complete(prompts, orders, _GREEDY.batch_size, progress)
        return [answer.text for answer in answers]

    def stream(self, prompt: Prompt, spec: GenerateSpec) -> Iterator[Answer]:
        """Yield an answer in pieces, as it is written. No piece ends inside a character."""
        return (piece for _, piece in self.stream_all([(prompt, spec)]))

    def stream_all(
        self, asked: Sequence[tuple[Prompt, GenerateSpec]]
    ) -> Iterator[tuple[int, Answer]]:
        """Stream several answers as one batch. Each piece comes with its prompt's number."""
        orders = [self._order(prompt, spec, spec.tokens) for prompt, spec in asked]
        added, shown = [list[int]() for _ in asked], [0] * len(asked)
        for at, token, finish in self.generator.stream(orders):
            added[at] += [] if token is None else [token]
            text = self.prompter.decode(asked[at][0], added[at])
            if finish or (len(text) > shown[at] and not text.endswith("\N{REPLACEMENT CHARACTER}")):
                yield at, Answer(text[shown[at] :], finish, len(added[at]))
                shown[at] = len(text)

    def seen(self, prompt: Prompt, most: int) -> list[int]:
        """The part of a prompt that the model reads. A conversation must leave room to answer."""
        if isinstance(self.prompter, Seq2SeqPrompter):
            return list(map(int, self.prompter.features.cut_prompt(prompt.tokens)))
        if prompt.is_chat and len(prompt.tokens) > self.window:
            return prompt.tokens[min(most, self.window // 2) - self.window :]
        return prompt.tokens[-self.window :]

    def _order(self, prompt: Prompt, spec: GenerateSpec, most: int) -> Order:
        source, tokens, seed = list[int](), self.seen(prompt, most), spec.seed
        if isinstance(self.prompter, Seq2SeqPrompter):
            source, tokens = tokens, self.prompter.starts
        if prompt.is_chat:
            # Without its start, a conversation would lose its roles and its question.
            most = min(most, self.generator.window + 1 - len(tokens))
            # Or all the answers to a file would take their chances at the same places.
            seed ^= zlib.crc32(np.array([*source, *tokens], dtype="<i4").tobytes())
        ends = self.prompter.ends_of(prompt)
        banned = [token for token in self.prompter.banned if token not in ends]
        heat = self.prompter.temperature if spec.temperature == "auto" else spec.temperature
        return Order(tokens, most, ends, banned, heat, spec.top_k, seed, spec.top_p, source)

    def _complete(
        self,
        prompts: Sequence[Prompt],
        orders: Sequence[Order],
        batch_size: int,
        progress: Progress | None,
    ) -> list[Answer]:
        written = self.generator.complete(orders, batch_size, progress)
        return [
            Answer(self.prompter.decode(prompt, added), finish, len(added))
            for prompt, (added, finish) in zip(prompts, written, strict=True)
        ]
