"""`task=multi`: several labels of any kinds, each with a task of its own."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.runtime.calling import Forward, Outputs, call
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import MEMBERS, TARGET, DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task
from trainer.tasks.losses import LOSS, OutputShapeError, example_losses
from trainer.tasks.multi.heads import Head, build_heads
from trainer.tasks.scoring import as_json


class Multi(Task):
    """The weighted mean of the labels' losses. An example may lack some of its labels.

    A model gives all outputs side by side, or a mapping with an entry for each label. Metrics and
    answers are named `LABEL/NAME`.
    """

    loss_key = "task.loss"
    score_dtype = torch.float64
    answers_ignore_padding = losses_are_independent = True
    trivial_predictor = "each label's commonest class or mean"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        self.data, self.heads = data, build_heads(spec, data)
        self.has_user_code = any(head.task.has_user_code for head in self.heads)
        self._metrics = {
            f"{head.name}/{name}": (head.task, name)
            for head in self.heads
            for name in (LOSS, *head.task.metric_names)
        }
        self.metric_names = list(self._metrics)

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        losses = []
        for head, own in self._outputs(outputs):
            each = head.task.losses(own, {TARGET: head.own_targets(batch[TARGET])})
            assert isinstance(each, Tensor)
            losses.append(torch.where(head.has_label(batch[TARGET]), each * head.factor, 0))
        return sum(losses[1:], losses[0])

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        """For each label: whether an example has it, its loss and count, and its task's row."""
        columns = []
        for head, own in self._outputs(outputs):
            labels = {**batch, TARGET: head.own_targets(batch[TARGET])}
            sums, counts, _ = example_losses(head.task, own, labels)
            first = torch.stack([head.has_label(batch[TARGET]), sums, counts], dim=1)
            columns += [first.double(), head.task.score(own, labels)]
        return torch.cat(columns, dim=1)

    def metrics(self, rows: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for head, own in self._rows(rows):
            scores = {LOSS: None, **dict.fromkeys(head.task.metric_names)}
            if own[:, 1].sum() > 0:
                scores = {LOSS: own[:, 0].sum() / own[:, 1].sum(), **head.task.metrics(own[:, 2:])}
            found |= _named(head, scores)
        return found

    def answer(self, model: Forward, batch: Batch) -> Answers:
        answers: dict[str, Any] = {}
        for head, own in self._outputs(call(model, self.feed(batch))):
            answers |= _named(head, head.task.decode(head.task.shaped(own, None).double().cpu()))
        return answers

    def mean_of_members(self, members: Outputs) -> Outputs:
        if isinstance(members, Tensor):
            each = [head.task.mean_outputs(members[..., head.outputs]) for head in self.heads]
            return torch.cat(each, dim=-1)
        own = {head.name: head.task.mean_outputs(part) for head, part in self._outputs(members)}
        return {**super().mean_of_members(members), **own}

    def higher_is_better(self, metric: str) -> bool | None:
        if metric not in self._metrics:
            return super().higher_is_better(metric)
        task, name = self._metrics[metric]
        return task.higher_is_better(name)

    def perfect_score(self, metric: str) -> float | None:
        if metric not in self._metrics:
            return None if None in (head.task.perfect_score(metric) for head in self.heads) else 0.0
        task, name = self._metrics[metric]
        return task.perfect_score(name)

    def meaning(self, metric: str) -> str:
        if metric not in self._metrics:
            return "; ".join(map(self._term, self.heads))
        task, name = self._metrics[metric]
        return task.meaning(name)

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        best = {head.name: head.task.trivial_outputs(for_loss=True) for head in self.heads}
        outputs = {name: one.expand(len(labels[TARGET]), *one.shape) for name, one in best.items()}
        sums, counts, _ = example_losses(self, outputs, labels)
        found = {LOSS: as_json(sums.sum() / counts.sum())}
        for head in self.heads:
            if (present := head.has_label(labels[TARGET])).any():
                own = {**labels, TARGET: head.own_targets(labels[TARGET])}
                own = {name: values[present] for name, values in own.items()}
                found |= _named(head, head.task.trivial_metrics(own))
        return found

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        found = {}
        for head, own in zip(self.heads, rows.split(self._widths, dim=1), strict=True):
            if len(labelled := (own[:, 0] == 1).nonzero()[:, 0]):
                found[head.name] = head.task.diagnose(own[labelled, 3:])
                for error in found[head.name].get("worst", ()):
                    error["row"] = int(labelled[error["row"]])
        return {"labels": found}

    def _outputs(self, outputs: Outputs) -> Iterator[tuple[Head, Outputs]]:
        """Each head, with its part of a model's outputs."""
        names, width = [head.name for head in self.heads], self.heads[-1].outputs.stop
        if isinstance(outputs, Mapping) and MEMBERS in outputs and MEMBERS not in names:
            return ((h, {**outputs, MEMBERS: outputs[MEMBERS][..., h.outputs]}) for h in self.heads)
        if isinstance(outputs, Mapping) and outputs.keys() >= set(names):
            return ((head, outputs[head.name]) for head in self.heads)
        if isinstance(outputs, Tensor) and outputs.shape[1:] == (width,):
            return ((head, outputs[:, head.outputs]) for head in self.heads)
        raise OutputShapeError(
            f"The task needs {width:,} outputs for an example, or a mapping with an entry for each "
            f"of: {', '.join(names)}."
        )

    def _rows(self, rows: Tensor) -> Iterator[tuple[Head, Tensor]]:
        """Each head, with its columns of `score` for the examples that have its label."""
        for head, own in zip(self.heads, rows.split(self._widths, dim=1), strict=True):
            yield head, own[own[:, 0] == 1, 1:]

    @cached_property
    def _widths(self) -> list[int]:
        """The number of columns that each head has in `score`."""
        zeros = torch.zeros(1, self.heads[-1].targets.stop)
        rows = (
            h.task.score(h.task.trivial_outputs(False)[None], {TARGET: h.own_targets(zeros)})
            for h in self.heads
        )
        return [3 + row.shape[1] for row in rows]

    def _term(self, head: Head) -> str:
        """What a label's part of the loss depends on."""
        target = head.task.target
        return f"{head.factor:.6g} × {head.task.meaning(LOSS)} in units of {target.scale}"


def _named(head: Head, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{head.name}/{name}": value for name, value in values.items()}


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Multi(spec, data)
