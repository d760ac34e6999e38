"""Completes and stores what the report says of a result: where it errs, and what it goes by."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.builder.assembly import Assembly
from trainer.builder.autos import flops_per_example
from trainer.builder.plan import Plan
from trainer.data.columns.table import TableFeatures
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.batch import load
from trainer.engine.evaluate import score_examples, seeded
from trainer.engine.folds import chunks_of
from trainer.engine.importance import columns_of, sample_of, shuffled_scores
from trainer.engine.order import Integers
from trainer.rundir.files import strict_json, write_text
from trainer.rundir.paths import RunDir
from trainer.tasks import Task
from trainer.tasks.losses import LOSS
from trainer.tasks.scoring import DIAGNOSTICS
from trainer.worker.forecasts import last_forecasts

Diagnosis = dict[str, Any]

# Estimates and no timing, so that the same run stores the same figures.
_IMPORTANCE_SECONDS = 1.0
_SECONDS_PER_ROW, _SECONDS_PER_FLOP, _SECONDS_PER_ACTIVATION = 3e-6, 3e-11, 2e-9
_FEWEST_ROWS, _MOST_ROWS = 100, 2000
_ENOUGH_ROWS, _MOST_REPEATS = 500, 5


def complete(
    assembly: Assembly, group: Group, weights: Mapping[str, Tensor], metrics: Mapping[str, Any]
) -> None:
    """Add lines and importances to the diagnoses among `metrics`, as a collective."""
    plan = assembly.plan
    splits = {"valid": plan.dataset.valid, "test": plan.dataset.test}
    for split, source in splits.items():
        if source and (forecasts := last_forecasts(assembly.learner, weights, plan.task, source)):
            metrics[f"{split}/{DIAGNOSTICS}"].update(forecasts)
    found = [
        (source, diagnosis)
        for split, source in splits.items()
        if source and (diagnosis := metrics.get(f"{split}/{DIAGNOSTICS}"))
    ]
    for source, diagnosis in found:
        for error in (each for part in _parts(diagnosis) for each in part.get("worst", ())):
            lines, files = source.locate(rows := np.array([error.pop("row")]))
            error |= {"line": int(lines[0])} | ({"file": files[0]} if files else {})
            error |= _illustration(assembly, weights, source, rows)
    if found and _gets_importance(plan):
        source, diagnosis = found[0]
        with assembly.heartbeat.slow_work("evaluating"):
            diagnosis |= _importance(assembly, group, weights, source)


def store(metrics: Mapping[str, Any], run: RunDir, step: int, confidential: bool) -> dict[str, Any]:
    """Write the diagnoses among `metrics` to their file, if it can be, and return the rest."""
    names = [name for name in metrics if name.endswith(f"/{DIAGNOSTICS}")]
    for part in (part for name in names if confidential for part in _parts(metrics[name])):
        part.get("residuals", {}).pop("points", None)  # they hold true labels
        part.pop("worst", None)
        part.get("forecasts", []).clear()
        if "labels" in part:
            part["labels"] = {str(at): own for at, own in enumerate(part["labels"].values())}
    if splits := {name.partition("/")[0]: metrics[name] for name in names if metrics[name]}:
        with contextlib.suppress(OSError):
            content = {"format": 1, "step": step, "splits": splits}
            write_text(run.diagnostics, strict_json(content) + "\n")
    return {name: value for name, value in metrics.items() if name not in names}


def _parts(diagnosis: Diagnosis) -> Iterator[Diagnosis]:
    """A diagnosis, and under `task=multi` that of each label."""
    yield diagnosis
    yield from diagnosis.get("labels", {}).values()


def _illustration(
    assembly: Assembly, weights: Mapping[str, Tensor], source: Source, rows: Integers
) -> Diagnosis:
    """Let the task show one example. Every rank does, as a sharded model needs."""
    task, learner = assembly.plan.task, assembly.learner
    if type(task).illustrate is Task.illustrate:
        return {}
    (chunk,) = chunks_of(source, 1, rows)
    with torch.no_grad(), seeded(learner.device, 0), assembly.heartbeat.slow_work("evaluating"):
        forward = chunk.through(learner.forward_with(weights))
        return task.illustrate(forward, load(source, rows, learner.device))


def _gets_importance(plan: Plan) -> bool:
    """Only a table does, under a model whose cost is known. A key hides the columns' names."""
    spec = plan.spec
    is_table = isinstance(plan.dataset.preprocessing.features, TableFeatures)
    is_known = spec.model.type != "custom" and plan.partition is None
    return is_table and is_known and spec.checkpoint.key_file is None


def _importance(
    assembly: Assembly, group: Group, weights: Mapping[str, Tensor], source: Source
) -> Diagnosis:
    """Shuffle each column on as many rows as about a second allows, if those are enough."""
    plan, learner = assembly.plan, assembly.learner
    columns = columns_of(plan.dataset.preprocessing)
    affordable = int(_IMPORTANCE_SECONDS / _seconds_per_row(plan) / (len(columns) + 1))
    rows = min(len(source), affordable, _MOST_ROWS)
    if rows < min(_FEWEST_ROWS, len(source)):
        return {}
    repeats = max(1, min(min(affordable, _ENOUGH_ROWS) // rows, _MOST_REPEATS))
    forward, scorers = learner.forward_with(weights), assembly.bind(group)
    score = partial(score_examples, forward, plan.task, device=learner.device, group=scorers)
    plain, shuffled = shuffled_scores(
        score, plan.task, sample_of(source, rows, 0), columns, metric=LOSS, repeats=repeats, seed=0
    )
    rises = zip(columns, shuffled.mean(axis=1) - plain, strict=True)
    found = {column.name: float(f"{rise:.4g}") for column, rise in rises}
    return {"importance": {"rows": rows, "repeats": repeats, "columns": found}}


def _seconds_per_row(plan: Plan) -> float:
    """Estimate the forward pass of one example, through one member if the model is a bag."""
    members, activations = plan.dataset.preprocessing.folds or 1, plan.cost.activations
    work = flops_per_example(plan) / 3 * _SECONDS_PER_FLOP + activations * _SECONDS_PER_ACTIVATION
    return _SECONDS_PER_ROW + work / members
