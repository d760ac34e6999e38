"""Builds a run's model again, with its task and its stored weights."""

from dataclasses import dataclass
from typing import cast

from torch import nn

from trainer.builder.preprocessing_file import load_preprocessing
from trainer.checkpoint.inputs import KeyFile
from trainer.checkpoint.result import Which, read_weights
from trainer.data import Preprocessing
from trainer.errors import RunError
from trainer.models import build_model
from trainer.models.bag import join_members, members_of
from trainer.models.reference import add_reference, without_reference
from trainer.rundir.paths import RunDir
from trainer.schema.checks import TRAINING_MODES
from trainer.schema.run import RunSpec
from trainer.tasks import Task, build_task, task_type
from trainer.tasks.wiring import connect


@dataclass(frozen=True)
class Trained:
    """A run's model on the CPU, in evaluation mode."""

    model: nn.Module
    task: Task
    preprocessing: Preprocessing
    description: str
    """Which weights these are, in words."""


def model_for(spec: RunSpec, fitted: Preprocessing, task: Task) -> nn.Module:
    """Build the model with its initial weights, and tell `task` what it takes."""
    keep_eval, planning = spec.task.has_own_loss, spec.mode == "check"
    model = build_model(
        spec.model, fitted.signature, fitted.blueprint, spec.seed, keep_eval, planning
    )
    connect(task, members_of(model)[0])
    if fitted.folds:
        join_members(model, task.mean_of_members)
    if _compares_with_reference(spec, task):
        add_reference(model, pretrained=spec.model.type == "huggingface")
    return model


def _compares_with_reference(spec: RunSpec, task: Task) -> bool:
    """Whether the mode computes a preference's loss. Answers and exports need no reference."""
    return task_type(spec.task, task.data) == "preference" and spec.mode in (
        *TRAINING_MODES,
        "eval",
    )


def open_trained(spec: RunSpec, fitted: Preprocessing | None = None) -> Trained:
    """Load the model of `run_dir` with the chosen `weights`. The run is only read."""
    assert spec.run_dir is not None
    run = RunDir(spec.run_dir)
    fitted = fitted or load_preprocessing(run, KeyFile(spec.checkpoint.key_file))
    task = build_task(spec.task, fitted.info)
    model = model_for(spec, fitted, task)
    tensors, description = read_weights(
        run, spec.checkpoint, cast(Which, spec.weights), averaged=spec.ema.delivered
    )
    tensors = tensors if _compares_with_reference(spec, task) else without_reference(tensors)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise RunError(f"The weights in {run.path} do not fit its config.yaml. {error}") from None
    return Trained(model.eval(), task, fitted, description)
