"""Adds tokens to prompts, a batch at a time. No answer depends on the rest of its batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trainer.engine.evaluate import seeded
from trainer.generation.caches import CachedTexts
from trainer.generation.sampling import Sampler

Finish = Literal["stop", "length"]
"""Why a text ended: the model wrote an end token, or had no more room."""

_MOST_CACHED_TOKENS = 2**14


@dataclass(frozen=True)
class Order:
    """The tokens of a prompt, and how to go on from them."""

    tokens: list[int]
    most: int
    """How many tokens may be added."""
    ends: frozenset[int]
    banned: list[int]
    """Tokens that are never written."""
    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0
    top_p: float = 1.0
    source: Sequence[int] = ()
    """The prompt of an encoder-decoder, whose `tokens` only start the answer."""


class Written(NamedTuple):
    """What one step added to one of a batch's texts."""

    order: int
    token: int | None
    """None for an end token."""
    finish: Finish | None


class _Text:
    """An order under way."""

    def __init__(self, number: int, order: Order) -> None:
        self.number, self.order, self.tokens = number, order, list(order.tokens)
        self.sampler = Sampler(
            order.temperature, order.top_k, order.seed, order.banned, order.top_p
        )

    def add(self, token: int) -> Written:
        if token in self.order.ends:
            return Written(self.number, None, "stop")
        self.tokens.append(token)
        is_full = len(self.tokens) - len(self.order.tokens) >= self.order.most
        return Written(self.number, token, "length" if is_full else None)


@dataclass(frozen=True)
class TokenGenerator:
    """Runs a language model a token at a time."""

    next_logits: Callable[[Tensor], Tensor]
    """From `[1, tokens]` to `[1, vocabulary]`, for a model without a cache."""
    start_cache: Callable[[], CachedTexts] | None
    window: int
    """The most tokens that the model can see. Of a longer text it sees the last."""
    device: torch.device

    def complete(
        self, orders: Sequence[Order], batch_size: int, progress: Callable[[int], None] | None
    ) -> list[tuple[list[int], Finish]]:
        """Return the tokens that are added to each order. Prompts of like lengths go together."""
        added: list[list[int]] = [[] for _ in orders]
        finishes: dict[int, Finish] = {}
        for batch in self._batches(orders, batch_size if self.start_cache else 1):
            for at, token, finish in self.stream([orders[number] for number in batch]):
                added[batch[at]] += [] if token is None else [token]
                if finish:
                    finishes[batch[at]] = finish
                    if progress:
                        progress(1)
        return [(tokens, finishes[number]) for number, tokens in enumerate(added)]

    @torch.no_grad()
    def stream(self, orders: Sequence[Order]) -> Iterator[Written]:
        """Yield the tokens of one batch as they are written."""
        texts = [_Text(number, order) for number, order in enumerate(orders)]
        cache: CachedTexts | None = None
        cached: list[_Text] = []
        while texts:
            fitting = [text for text in texts if len(text.tokens) <= self.window]
            batched: dict[_Text, Tensor] = {}
            if self.start_cache and fitting:
                if cache is None or cache.width >= self.window:
                    cache, unread = self.start_cache(), [text.tokens for text in fitting]
                    cache.attend([text.order.source for text in fitting])
                else:
                    if fitting != cached:
                        cache.keep([cached.index(text) for text in fitting])
                    unread = [text.tokens[-1:] for text in fitting]
                cached = fitting
                batched = dict(zip(cached, cache.extend(unread).cpu(), strict=True))
            written = [text.add(self._choose(text, batched.get(text))) for text in texts]
            texts = [text for text, each in zip(texts, written, strict=True) if not each.finish]
            yield from written

    def _choose(self, text: _Text, batched: Tensor | None) -> int:
        logits = self._alone(text) if batched is None else batched
        text.sampler.advance(len(logits))
        token, is_close = text.sampler.choose(logits)
        if is_close and batched is not None:
            # A batch rounds in its own way, so a near tie is settled without it.
            token, _ = text.sampler.choose(self._alone(text))
        return token

    def _alone(self, text: _Text) -> Tensor:
        seen = text.tokens[-self.window :]
        if self.start_cache:
            (cache := self.start_cache()).attend([text.order.source])
            return cache.extend([seen])[0]
        with seeded(self.device, len(text.tokens)):  # for a model that samples in evaluation too
            return self.next_logits(torch.tensor([seen], dtype=torch.int32, device=self.device))[0]

    def _batches(self, orders: Sequence[Order], size: int) -> Iterator[list[int]]:
        batch: list[int] = []
        given = [len(order.source) + len(order.tokens) for order in orders]
        for number in sorted(range(len(orders)), key=given.__getitem__):
            order = orders[number]
            width = len(order.source) + min(len(order.tokens) + order.most, self.window)
            if batch and (len(batch) == size or (len(batch) + 1) * width > _MOST_CACHED_TOKENS):
                yield batch
                batch = []
            batch.append(number)
        if batch:
            yield batch
