"""Brings a checkpoint of an earlier release up to date."""

import math
from collections.abc import Mapping
from typing import Any

_OFF_BEFORE_THEY_EXISTED: dict[str, Any] = {
    "ema.decay": None,
    "optimizer.bias_correction": "moments",
    "optimizer.centralize": False,
    "recompute": False,
    "sink.fast_kernels": False,
    "task.label_smoothing": 0.0,
    "parallel.shard": 1,
    "parallel.tensor": 1,
    "parallel.pipeline": 1,
    "the reduce_lr_on_plateau callback": None,
    "the lr_milestones callback": None,
    "the lr_function callback": None,
}
"""Entries of `Progress.conditions`, with the value that a checkpoint without them trained under."""
_ROUNDING = 1e-4


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Fill in the fields that an older manifest lacks, as it is parsed."""
    return {"layout": {"kind": "whole"}} | fields


def migrate_progress(progress: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in the conditions that an older `Progress` did not record, as its state is loaded."""
    if "conditions" not in progress:
        return progress
    conditions = _OFF_BEFORE_THEY_EXISTED | progress["conditions"]
    if conditions.get("sink.compile") and conditions.get("device") == "cpu":
        conditions.setdefault("the version of the compiled kernels", 1)
    return {**progress, "conditions": conditions}


def is_same_score(metric: str, recorded: Mapping[str, Any], rescored: Mapping[str, Any]) -> bool:
    """Whether `metric` has kept its meaning, for a checkpoint that records no definition of it.

    The same best weights must then get the same score. That takes the model, so this part of the
    migration waits until training resumes.
    """
    # The training loss cannot be measured again, but changes its meaning with the validation loss.
    metric = metric.replace("train/loss", "valid/loss")
    old, new = recorded.get(metric), rescored.get(metric)
    if old is None or new is None:
        return old is new
    return math.isclose(old, new, rel_tol=_ROUNDING)
