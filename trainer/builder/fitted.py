"""Gives the data to a model that fits some of its tensors directly."""

import numpy as np

from trainer.data import Dataset
from trainer.engine.batch import spread_rows
from trainer.models.fitted import FoldedExamples
from trainer.schema.task import TaskSpec
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import FOLD
from trainer.tasks import Task

MOST_FITTED = 250_000
MOST_CALIBRATED = 8192


def has_usual_loss(spec: TaskSpec, kind: str) -> bool:
    """Whether the loss is cross-entropy or squared error, with at most a weight for each row."""
    return (
        isinstance(spec, SupervisedSpec)
        and spec.loss in ("auto", "cross_entropy", "mse")
        and not spec.label_smoothing
        and not (spec.class_weights and kind != "classification")
    )


def folded_examples(
    dataset: Dataset, task: Task, most: int, grouped: bool = False
) -> FoldedExamples:
    """Read up to `most` of a bag's examples."""
    data, source = task.data, dataset.train
    arrays = source.take(spread_rows(len(source), most))
    assert data.target is not None
    (inputs,), targets = data.inputs, arrays[data.target.field]
    weights = arrays[data.weight] if data.weight else np.ones(len(targets))
    if data.target.kind == "classification" and (by_class := getattr(task, "class_weights", None)):
        weights = weights * np.array(by_class)[targets]
    weights = weights.astype(np.float32)
    return FoldedExamples(arrays[inputs], targets, weights, arrays[FOLD], grouped)
