"""`task=language_model`: the next token, at every place of a text."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import refuse
from trainer.runtime.calling import Outputs
from trainer.schema.task.base import LossSpec, SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task
from trainer.tasks.scoring import as_json
from trainer.tasks.supervised import SupervisedTask
from trainer.tasks.supervised.cross_entropy import cross_entropy, focal
from trainer.tasks.token_task import (
    BLEU,
    CHRF,
    EXACT_MATCH,
    HITS,
    LOG_PROBS,
    SUMMED_LOG_PROBS,
    WRITTEN,
    TokenTask,
    answer_meaning,
)

_TEXTS_AT_ONCE = 1024


class LanguageModel(SupervisedTask, TokenTask):
    """Predicts the next token at each place. A negative target has no loss."""

    name = "a language model"
    own_losses = ("cross_entropy", "focal")
    lower_is_better = ("perplexity",)

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        if isinstance(self.loss, LossSpec) or self._user_specs:
            key = "task.metrics" if self._user_specs else "task.loss"
            raise refuse(key, "For a language model, write a whole task: see task._target_.")
        self.score_dtype = torch.float32  # logits are too many to double
        known = bool(self.counts.by_class)
        self.trivial_predictor = "each token by its frequency" if known else "all tokens alike"

    def known_metrics(self) -> list[str]:
        return ["perplexity", "accuracy", *WRITTEN]

    def default_metrics(self) -> list[str]:
        return ["perplexity"]

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        if not self.are_scores(outputs):
            return super().losses(outputs, batch)
        targets, each = batch[self.target.field], -outputs[LOG_PROBS]
        if smoothing := self.spec.label_smoothing:
            spread = -outputs[SUMMED_LOG_PROBS] * (smoothing / self.target.width)
            each = (1 - smoothing) * each + spread
        elif self.loss == "focal":
            each = focal(each, self.spec.focal_gamma)
        return each.sum(dim=1), (targets >= 0).sum(dim=1).float()

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        if not self.are_scores(outputs):
            return super().score(outputs, batch)
        sums = -outputs[LOG_PROBS], outputs[HITS], batch[self.target.field] >= 0
        columns = [each.sum(dim=1).double() for each in sums]
        weights = batch.get(self.data.weight or "", torch.ones_like(columns[0]))
        return torch.stack([weights.double(), *columns], dim=1)

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        fits = outputs.ndim == 3 and (targets is None or outputs.shape[1] == targets.shape[1])
        if not fits or outputs.shape[2] != self.target.width:
            raise self.wrong_shape(outputs, f"{self.target.width:,} outputs at each token")
        return outputs

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        each = cross_entropy(
            outputs.flatten(0, 1), targets.clamp(min=0).long().flatten(), self.spec
        )
        return _over_real(each, targets), (targets >= 0).sum(dim=1).float()

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        true = targets.clamp(min=0).long().flatten()
        cross_entropies = functional.cross_entropy(outputs.flatten(0, 1), true, reduction="none")
        hits = (outputs.argmax(dim=2) == targets).sum(dim=1)
        parts = _over_real(cross_entropies, targets), hits, (targets >= 0).sum(dim=1)
        return torch.stack([part.double() for part in parts], dim=1)

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        cross_entropy_sum, hits, tokens = (
            columns.sum(dim=0) if weights is None else weights @ columns
        )
        values = {"perplexity": (cross_entropy_sum / tokens).exp(), "accuracy": hits / tokens}
        return {name: values[name] for name in self.own_metrics if name not in WRITTEN}

    def meaning(self, metric: str) -> str:
        return answer_meaning(self.spec) if metric == EXACT_MATCH else super().meaning(metric)

    def perfect_score(self, metric: str) -> float | None:
        return 100.0 if metric in (BLEU, CHRF) else super().perfect_score(metric)

    def decode(self, outputs: Tensor) -> Answers:
        return {"prediction": outputs[:, -1].argmax(dim=1)}

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        return self.counts.log_shares(self.target.width)

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        """Score it from how often each token comes, so that no logits need to exist."""
        seen = torch.zeros(self.target.width, dtype=torch.float64)
        for tokens in labels[self.target.field].split(_TEXTS_AT_ONCE):
            seen += tokens[tokens >= 0].bincount(minlength=self.target.width)
        by_token, smoothing = -self.trivial_outputs(for_loss=False), self.spec.label_smoothing
        losses = (1 - smoothing) * by_token + smoothing * by_token.mean()
        losses = focal(losses, self.spec.focal_gamma) if self.loss == "focal" else losses
        columns = torch.stack([seen @ by_token, seen[by_token.argmin()], seen.sum()])
        found = {"loss": seen @ losses / seen.sum(), **self.measure(columns[None], None)}
        return {name: as_json(value) for name, value in found.items()}


def _over_real(each: Tensor, targets: Tensor) -> Tensor:
    """For each text, the sum over its tokens that are not padding."""
    return torch.where(targets >= 0, each.view(targets.shape), 0).sum(dim=1)


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return LanguageModel(spec, data)
