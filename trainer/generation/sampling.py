"""Chooses the next token from logits."""

import numpy as np
import torch
from torch import Tensor

from trainer.errors import RunError

_ROUNDING = 2e-5
"""Of the largest logit: more than a batch's size or padding moves a logit in float32."""


class Sampler:
    """Draws the tokens of one text, with random numbers of its own."""

    def __init__(
        self, temperature: float, top_k: int | None, seed: int, banned: list[int], top_p: float = 1
    ) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = torch.Generator().manual_seed(seed)
        self._banned = torch.tensor(banned, dtype=torch.int64)
        self._noise = torch.zeros(0)

    def advance(self, vocabulary: int) -> None:
        """Draw the next token's noise: a Gumbel variable for each rank of likelihood."""
        if self._temperature:
            waits = torch.empty(min(self._top_k or vocabulary, vocabulary), dtype=torch.float64)
            self._noise = -waits.exponential_(generator=self._generator).log()

    def choose(self, logits: Tensor) -> tuple[int, bool]:
        """Return the token, and whether logits that were rounded otherwise could give another."""
        logits = logits.to("cpu", torch.float64, copy=True)
        if not logits.isfinite().all():
            raise RunError("The model's output is not finite, so it cannot write.")
        rounding = _ROUNDING * float(logits.abs().max())
        logits[self._banned] = -torch.inf
        rank, is_close = 0, False
        if len(self._noise) > 1:
            descending = -torch.from_numpy(np.sort(-logits.numpy())[: len(self._noise)])
            noisy = descending + self._temperature * self._noise
            if self._top_p < 1:
                chances = (descending / self._temperature).softmax(dim=0)
                beyond = chances.cumsum(dim=0) - chances - self._top_p
                is_close = bool(abs(beyond[noisy.argmax()]) < rounding / self._temperature)
                noisy[beyond >= 0] = -torch.inf
            scores, ranks = noisy.topk(2)
            rank, is_close = int(ranks[0]), is_close or bool(scores[0] - scores[1] < rounding)
        best, tokens = logits.topk(min(rank + 2, len(logits)))
        is_close |= bool((-best[max(rank - 1, 0) :].diff() < rounding).any())
        # `topk` breaks a tie in no set way, and `argmax` as transformers does.
        return int(tokens[rank] if rank else logits.argmax()), is_close
