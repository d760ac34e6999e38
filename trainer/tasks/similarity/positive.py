"""Similarity of pairs that all match, with the other pairs' texts as negatives."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.runtime.calling import Outputs
from trainer.signature import TARGET
from trainer.tasks.base import Batch, Losses
from trainer.tasks.losses import LOSS
from trainer.tasks.metrics.means import mean
from trainer.tasks.scoring import as_json
from trainer.tasks.similarity.base import Similarity, blocks

_RECALL = re.compile(r"recall_at_([1-9][0-9]{0,8})")
_MRR = "mrr"


class PositivePairs(Similarity):
    """Has each first text pick its second from all the second and negative texts at hand.

    The target numbers an example's texts, so that equal ones are known across examples.
    """

    pairs = "positive pairs"
    own_losses = ("contrastive",)
    default_metrics = ("recall_at_1", "recall_at_10", _MRR)
    known_metrics = ("recall_at_K", _MRR)

    def knows(self, metric: str) -> bool:
        return metric == _MRR or bool(_RECALL.fullmatch(metric))

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        vectors = self.vectors(outputs, batch)
        compared = _compare(vectors, batch[TARGET].long(), self.weights(batch, vectors))
        return torch.cat([self._losses(own, others) for own, others in compared])

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        vectors = self.vectors(outputs, batch)
        weights, texts = self.weights(batch, vectors), batch[TARGET].to(vectors)
        count = torch.full_like(weights, texts.shape[1])
        return torch.cat([torch.stack([weights, count], dim=1), texts, vectors.flatten(1)], dim=1)

    def metrics(self, rows: Tensor) -> dict[str, Any]:
        count = int(rows[0, 1])
        texts, vectors = rows[:, 2 : 2 + count], rows[:, 2 + count :].unflatten(1, (count, -1))
        return self._measure(vectors, texts.long(), rows[:, 0])

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        same = torch.ones(*labels[TARGET].shape, 1, dtype=torch.float64)
        found = self._measure(same, labels[TARGET].long(), self.weights(labels, same))
        return {name: as_json(value) for name, value in found.items()}

    def _losses(self, own: Tensor, others: Tensor) -> Tensor:
        logits = self.spec.scale * torch.cat([own, others], dim=1)
        return logits.logsumexp(dim=1) - logits[:, 0]

    def _measure(self, vectors: Tensor, texts: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Rank a whole split's distinct texts for each first text. A tie is broken by lot."""
        parts = [
            [self._losses(own, others), (others > own).sum(dim=1), (others == own).sum(dim=1)]
            for own, others in _compare(vectors, texts, weights, distinct=True)
        ]
        losses, ahead, tied = (torch.cat(part).double() for part in zip(*parts, strict=True))
        ahead, places = torch.where(losses.isfinite(), ahead, torch.nan), tied + 1
        found = {LOSS: losses}
        for name in self.metric_names:
            if recall := _RECALL.fullmatch(name):
                found[name] = ((int(recall[1]) - ahead) / places).clamp(0, 1)
            else:  # the mean of 1 / rank over the places of the tie
                found[name] = ((ahead + places + 1).digamma() - (ahead + 1).digamma()) / places
        return {name: mean(values, weights) for name, values in found.items()}


def _compare(
    vectors: Tensor, texts: Tensor, weights: Tensor, distinct: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """For blocks of first texts: the cosine with their own second, and with every candidate.

    That of a candidate is `-inf` unless it is a true negative: not the first text itself, not
    paired with it in any of these examples, and of an example that has a weight.
    """
    vectors = functional.normalize(vectors, dim=2)
    candidates, numbers = vectors[:, 1:].flatten(0, 1), texts[:, 1:].flatten()
    usable = (numbers >= 0) & (weights > 0).repeat_interleave(texts.shape[1] - 1)
    if distinct:
        ordered, order = torch.where(usable, numbers, -1).sort(stable=True)
        usable[order[1:][ordered[1:] == ordered[:-1]]] = False
    base, (first, second) = texts.max() + 1, texts[:, :2].unbind(dim=1)
    matches = torch.cat([first * base + second, second * base + first, first * (base + 1)])
    matches = matches.sort().values
    for rows in blocks(len(texts), len(numbers)):
        found = vectors[rows, 0] @ candidates.T
        places = torch.arange(len(texts), device=texts.device)[rows, None] * (texts.shape[1] - 1)
        codes = first[rows, None] * base + numbers
        known = matches[torch.searchsorted(matches, codes).clamp(max=len(matches) - 1)] == codes
        is_own = places == torch.arange(len(numbers), device=texts.device)
        own = torch.where(is_own, found, 0).sum(dim=1, keepdim=True)
        yield own, found.masked_fill(known | ~usable, -torch.inf)
