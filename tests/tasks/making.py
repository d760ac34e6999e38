"""Built-in tasks on made-up labels, and their scores on given outputs."""

import json

import torch

from trainer.builder.objectives import numeric_metrics
from trainer.schema.task import AutoTaskSpec
from trainer.signature import TARGET, WEIGHT, DataInfo, Target
from trainer.tasks import build_task
from trainer.tasks.losses import example_losses
from trainer.tasks.scoring import Scores, score_batch, summarize


def task_of(kind, classes=(), sizes=(), *, target=None, examples=None, **options):
    """`sizes` counts each class in training. `target` has further fields of the `Target`."""
    fields = {"shape": (len(classes),)} if kind == "multilabel" else {}
    label = Target(kind, classes=classes, counts=sizes, **fields | (target or {}))
    data = DataInfo({}, label, WEIGHT, examples or sum(sizes))
    return build_task(AutoTaskSpec.model_validate(options), data)


def measure(task, outputs, targets, batch_sizes=None, weights=None):
    fields = {TARGET: targets} | ({} if weights is None else {WEIGHT: weights})
    rows = torch.arange(len(targets)).split(batch_sizes or len(targets))
    scores = [score_batch(task, outputs[r], {n: t[r] for n, t in fields.items()}) for r in rows]
    metrics = summarize(task, Scores(torch.cat([each.rows for each in scores]), scores[0].sums))
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    return metrics


def losses(task, outputs, targets):
    """Each example's sum and count."""
    return example_losses(task, outputs, {TARGET: targets})[:2]


def directions(task):
    return {name: task.higher_is_better(name) for name in numeric_metrics(task)}
