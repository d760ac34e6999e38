"""Finds the threshold that goes with a trained model's weights."""

from collections.abc import Mapping
from typing import Any

import torch

from trainer.builder.keyed_data import under_key
from trainer.builder.objectives import VALID
from trainer.builder.preprocessing_file import load_preprocessing
from trainer.builder.trained import open_trained
from trainer.checkpoint.encrypted_text import decrypt_text
from trainer.checkpoint.inputs import KeyFile
from trainer.checkpoint.result import PREPROCESSING, result_metadata
from trainer.data import Preprocessing, prepare
from trainer.engine.evaluate import evaluate
from trainer.errors import InputError, Problem, refuse
from trainer.rundir.paths import RunDir
from trainer.schema.custom import code_targets
from trainer.schema.run import RunSpec
from trainer.signature import Decision
from trainer.tasks import Task, build_task
from trainer.tasks.supervised.threshold import THRESHOLD, ThresholdTask

_KEY = "task.threshold"
_NOT_STORED = "No threshold is stored for these weights, so auto needs the run's validation set."


def with_decision(fitted: Preprocessing, task: Task, metrics: Mapping[str, Any]) -> Preprocessing:
    """Add to a finished run's preprocessing the threshold that its result goes by."""
    if not isinstance(task, ThresholdTask):
        return fitted
    chosen = task.after_validation({THRESHOLD: metrics.get(VALID + THRESHOLD)})
    return fitted.model_copy(update={"decision": chosen.decision})


def decided_preprocessing(spec: RunSpec) -> Preprocessing:
    """Load the preprocessing of `run_dir`, with the threshold of the weights that `spec` names."""
    assert spec.run_dir is not None
    key_file = KeyFile(spec.checkpoint.key_file)
    return with_threshold(spec, load_preprocessing(RunDir(spec.run_dir), key_file))


def with_threshold(spec: RunSpec, fitted: Preprocessing) -> Preprocessing:
    """Add the threshold that `task.threshold` sets, or that `auto` comes to."""
    if (wanted := getattr(spec.task, "threshold", None)) is None:
        return fitted
    task = build_task(spec.task, fitted.info)
    assert isinstance(task, ThresholdTask)  # any other has refused the key
    if wanted != "auto":
        return fitted.model_copy(update={"decision": task.decision})
    if spec.run_dir is None or (spec.mode == "export" and spec.input):
        raise refuse(_KEY, f"{_NOT_STORED} Give a number.")
    stored, metric = _stored(spec, RunDir(spec.run_dir)), spec.objective.metric.removeprefix(VALID)
    if not stored or (stored.positive, stored.chosen_by) != (task.positive_class, metric):
        stored = _choose_again(spec, fitted)
    return fitted.model_copy(update={"decision": stored})


def _stored(spec: RunSpec, run: RunDir) -> Decision | None:
    metadata = result_metadata(run, spec.checkpoint) if spec.weights is None else {}
    if PREPROCESSING not in metadata:
        return None
    key_file = KeyFile(spec.checkpoint.key_file)
    text = decrypt_text(metadata[PREPROCESSING].encode(), run.model, key_file)
    return Preprocessing.parse(text, str(run.model)).decision


def _choose_again(spec: RunSpec, fitted: Preprocessing) -> Decision | None:
    # The mode may have been let through because it imports neither dataset nor metric.
    if not spec.trust_code and any(each.node != ("model",) for each in code_targets(spec)):
        raise refuse(_KEY, f"{_NOT_STORED} Give trust_code=true for its code, or a number.")
    trained = open_trained(spec, fitted)
    assert isinstance(trained.task, ThresholdTask)
    task = trained.task.choosing_by(spec.objective)
    try:
        with under_key(spec.checkpoint.key_file):
            valid = prepare(spec.data, fitted=fitted).valid
    except InputError as error:
        raise InputError(
            Problem(_KEY, f"{_NOT_STORED} Or give a number."), *error.problems
        ) from None
    if valid is None:
        raise refuse(_KEY, f"{_NOT_STORED} It has none, so give a number.")
    return task.after_validation(evaluate(trained.model, task, valid, torch.device("cpu"))).decision
