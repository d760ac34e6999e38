"""`task=tagging`: a tag for each word of a sentence."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.errors import Problems, did_you_mean
from trainer.runtime.calling import Forward, Inputs, Outputs, call
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import INPUTS, TARGET, WORD_STARTS, DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task
from trainer.tasks.losses import LOSS, OutputShapeError
from trainer.tasks.metrics.entities import entity_counts, tally
from trainer.tasks.scoring import as_json
from trainer.tasks.supervised.classes import (
    ClassCounts,
    as_tensor,
    example_weights,
    weights_meaning,
)
from trainer.tasks.supervised.cross_entropy import cross_entropy

ACCURACY, F1 = "accuracy", "entity_f1"
OF_ENTITIES = (F1, "entity_precision", "entity_recall")
_KEYS = {"loss", "metrics", "label_smoothing", "focal_gamma", "class_weights"}
_DIGITS = 7  # what float32 holds


class Tagging(Task):
    """Reads each word's tag from the logits at its first token.

    A sentence that is longer than the model's context has its windows end to end in one row. A
    target beyond the classes is a tag that training lacks: it has no loss, and is never right.
    """

    has_user_code = False
    answers_ignore_padding = True
    trivial_predictor = "the commonest tag"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        assert data.target is not None
        self.spec, self.data, self.target = spec, data, data.target
        self._context, self._width = data.target.shape[0], data.target.width
        self._counts = ClassCounts(sum(data.target.counts), data.target.counts)
        known = [*OF_ENTITIES, ACCURACY] if data.target.roles else [ACCURACY]
        _check(spec, known)
        wanted = known if spec.metrics == "auto" else spec.metrics
        self.metric_names = [name for name in known if name in wanted]
        weights, classes = spec.class_weights, data.target.classes
        self._weights = example_weights(weights, classes, self._counts) if weights else None

    def feed(self, batch: Batch) -> Inputs:
        tokens = batch[INPUTS]
        if tokens.shape[1] <= self._context:
            return tokens
        return tokens.reshape(len(tokens), -1, self._context)[self._filled(batch)]

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        targets = batch[TARGET]
        known = (targets >= 0) & (targets < self._width)
        logits = self._logits(outputs, batch).flatten(0, 1)
        each = self._cross_entropy(logits, torch.where(known, targets, 0).long().flatten())
        return torch.where(known, each.view(known.shape), 0).sum(dim=1), known.sum(dim=1)

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        targets, logits = batch[TARGET].cpu(), self._logits(outputs, batch).cpu()
        logits = logits[targets >= 0]
        rows = self._rows(targets, logits.argmax(dim=-1), batch)
        return rows if logits.isfinite().all() else rows * torch.nan

    def metrics(self, rows: Tensor) -> dict[str, Any]:
        totals = (rows[:, :1] * rows[:, 1:]).sum(dim=0)
        right, true, predicted = totals[2:].view(-1, 3).sum(dim=0)
        ratios = [(2 * right, true + predicted), (right, predicted), (right, true)]
        found = {ACCURACY: (totals[1], totals[0]), **dict(zip(OF_ENTITIES, ratios, strict=True))}
        shares = {name: part / whole if whole else 0.0 for name, (part, whole) in found.items()}
        return {name: shares[name] for name in self.metric_names}

    def answer(self, model: Forward, batch: Batch) -> Answers:
        logits = self._logits(call(model, self.feed(batch)), batch).double().cpu()
        starts, classes = batch[WORD_STARTS].cpu(), self.target.classes
        chances, tags = logits[starts].softmax(dim=-1).max(dim=-1)
        sizes = starts.sum(dim=1).tolist()
        return {
            "prediction": [[classes[n] for n in each.tolist()] for each in tags.split(sizes)],
            "probability": [each.tolist() for each in chances.round(decimals=_DIGITS).split(sizes)],
        }

    def higher_is_better(self, metric: str) -> bool | None:
        return metric != LOSS

    def perfect_score(self, metric: str) -> float | None:
        return None if metric == LOSS and self.spec.label_smoothing else float(metric != LOSS)

    def meaning(self, metric: str) -> str:
        if metric != LOSS:
            return ""
        spec = self.spec
        name = f"focal {spec.focal_gamma}" if spec.loss == "focal" else "cross_entropy"
        smoothing = f" {spec.label_smoothing}" if spec.label_smoothing else ""
        return name + smoothing + weights_meaning(self._weights)

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        targets, commonest = labels[TARGET], self._counts.log_shares(self._width).argmax()
        rows = self._rows(targets, commonest.expand(int((targets >= 0).sum())), labels)
        logits = self._counts.log_shares(self._width, self._weights)
        by_tag = self._cross_entropy(logits.expand(self._width, -1), torch.arange(self._width))
        sentences, places = ((targets >= 0) & (targets < self._width)).nonzero().T
        weights = rows[sentences, 0]
        loss = (weights * by_tag[targets[sentences, places]]).sum() / weights.sum()
        return {name: as_json(v) for name, v in ({LOSS: loss} | self.metrics(rows)).items()}

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():
            return {}
        return {"hits": rows[:, 3:].sum(dim=0).view(-1, 3)[:-1].long().tolist()}

    def _filled(self, batch: Batch) -> Tensor:
        """Which windows of `[examples, windows]` hold a word."""
        starts = batch[WORD_STARTS]
        return starts.reshape(len(starts), -1, self._context).any(dim=2)

    def _logits(self, outputs: Outputs, batch: Batch) -> Tensor:
        """The outputs as `[examples, tokens, tags]`, with each sentence's windows joined."""
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        length = batch[INPUTS].shape[1]
        wanted = (min(length, self._context), self._width)
        if not isinstance(logits, Tensor) or logits.shape[1:] != wanted:
            raise OutputShapeError(
                f"Tagging needs {self._width:,} logits at each token: [sentences, tokens, tags]. "
                "Use model=tagger, model=huggingface, or a model of your own that gives them."
            )
        if length <= self._context:
            return logits
        filled = self._filled(batch)
        joined = logits.new_zeros(*filled.shape, *wanted)
        return joined.index_put((filled,), logits).flatten(1, 2)

    def _cross_entropy(self, logits: Tensor, tags: Tensor) -> Tensor:
        weights = as_tensor(self._weights, logits) if self._weights else None
        return cross_entropy(logits, tags, self.spec, weights)

    def _rows(self, targets: Tensor, predicted: Tensor, batch: Batch) -> Tensor:
        """Each sentence's weight, words and right tags, and then its counts of each class.

        A class is a type of entity, or else a tag. The last is for those that training lacks.
        """
        size, roles = len(targets), self.target.roles
        sentences, true = (targets >= 0).nonzero()[:, 0], targets[targets >= 0].long()
        is_right = true == predicted
        if roles:
            codes, unknown = torch.tensor([role.code for role in roles]), true - self._width
            own = torch.where(unknown < 0, codes[true.clamp(max=self._width - 1)], unknown)
            shape = size, max(role.entity for role in roles) + 2
            counts = entity_counts(own, codes[predicted], sentences, shape)
        else:
            found = (sentences[is_right], true[is_right]), (sentences, true), (sentences, predicted)
            counts = torch.stack([tally(*each, (size, self._width + 1)) for each in found], dim=-1)
        weights = batch.get(self.data.weight or "", torch.ones(size)).cpu()
        words = [each.bincount(minlength=size) for each in (sentences, sentences[is_right])]
        rows = torch.column_stack([each.double() for each in (weights, *words, counts.flatten(1))])
        return rows.to(batch[TARGET].device)


def _check(spec: SupervisedSpec, known: list[str]) -> None:
    problems = Problems()
    for name in () if spec.metrics == "auto" else spec.metrics:
        if name in OF_ENTITIES and name not in known:
            reason = f"{name} needs tags that mark entities, such as B-PER."
            problems.add("task.metrics", f"{reason} If they are numbers, set data.tag_names.")
        elif name not in (LOSS, *known):
            hint = did_you_mean(name, known) if isinstance(name, str) else ""
            problems.add("task.metrics", f"Those of these tags: {', '.join(known)}.{hint}")
    stated = spec.stated()
    for key in sorted(stated.keys() - _KEYS):
        problems.add(f"task.{key}", "It has no use for tagging. Leave it out.")
    if spec.loss not in ("auto", "cross_entropy", "focal"):
        problems.add("task.loss", "Tagging takes cross_entropy or focal.")
    if "focal_gamma" in stated and spec.loss != "focal":
        problems.add("task.focal_gamma", "It is for task.loss=focal.")
    if spec.label_smoothing and spec.loss == "focal":
        problems.add("task.label_smoothing", "It is for task.loss=cross_entropy.")
    problems.raise_if_any()


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Tagging(spec, data)
