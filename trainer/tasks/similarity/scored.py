"""Similarity of pairs that have a score."""

from typing import Any

import torch
from torch import Tensor

from trainer.runtime.calling import Outputs
from trainer.signature import TARGET
from trainer.tasks.base import Batch, Losses
from trainer.tasks.losses import LOSS
from trainer.tasks.metrics.correlation import CORRELATIONS
from trainer.tasks.metrics.means import mean
from trainer.tasks.metrics.numbers import residuals, worst
from trainer.tasks.scoring import as_json
from trainer.tasks.similarity.base import Similarity, blocks, cosines


class ScoredPairs(Similarity):
    """Brings the pairs' cosines into the order of their scores, or with `mse` near to them."""

    pairs = "scored pairs"
    own_losses = ("cosent", "mse")
    default_metrics = known_metrics = tuple(CORRELATIONS)

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        found = cosines(self.vectors(outputs, batch))
        if self.loss == "mse":
            return (found - batch[TARGET]).square()
        loss = cosent(found, batch[TARGET], self.weights(batch, found), self.spec.scale)
        return loss.to(found.dtype).expand_as(found)

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        found = cosines(self.vectors(outputs, batch))
        return torch.stack([found, batch[TARGET].to(found), self.weights(batch, found)], dim=1)

    def metrics(self, rows: Tensor) -> dict[str, Any]:
        found, scores, weights = rows.unbind(dim=1)
        metrics = {name: CORRELATIONS[name](found, scores, weights) for name in self.metric_names}
        if self.loss == "mse":
            return metrics
        return metrics | {LOSS: cosent(found, scores, weights, self.spec.scale)}

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        """Compare the scores with the straight line that best gives them from the cosines."""
        assert self.data.target is not None
        found, scores, weights = rows.unbind(dim=1)
        scores = scores * self.data.target.scale + self.data.target.mean
        found, centred = found - mean(found, weights), scores - mean(scores, weights)
        errors = found * mean(found * centred, weights) / mean(found.square(), weights) - centred
        drawn = residuals(errors, scores)
        return drawn and drawn | {"worst": worst(errors[:, None], scores[:, None], weights)}

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        metrics = dict.fromkeys(self.metric_names, 0.0)
        if self.loss != "mse":
            return metrics  # a few pairs out of order give a good model a higher CoSENT than this
        scores = labels[TARGET].double()
        return {LOSS: as_json(mean((1 - scores).square(), self.weights(labels, scores))), **metrics}


def cosent(found: Tensor, scores: Tensor, weights: Tensor, scale: float) -> Tensor:
    """CoSENT: the log of 1 plus, for every two pairs, `exp` of how far the worse one is ahead.

    Weights are scaled to average 1 among the pairs that have any, and then count as copies.
    """
    # In 64 bits no term can overflow: an exponent is at most twice the scale.
    found, weights = scale * found.double(), weights.double()
    weights = weights / (weights.sum() / (weights > 0).sum()).nan_to_num(1.0)
    as_worse, as_better = weights * found.exp(), weights * (-found).exp()
    terms = [
        as_worse[rows] @ ((scores[rows, None] < scores).double() @ as_better)
        for rows in blocks(len(scores), len(scores))
    ]
    return torch.stack(terms).sum().log1p()
