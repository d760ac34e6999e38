"""A run's model, opened for use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from trainer.build.preprocessing_file import load_preprocessing
from trainer.checkpoint.result import Which, read_weights
from trainer.checkpoint.sources import KeyFile
from trainer.data import Preprocessing
from trainer.errors import RunError
from trainer.models import build_model
from trainer.rundir.paths import RunDir
from trainer.signature import Signature
from trainer.spec.run import RunSpec
from trainer.tasks import ClassCounts, Task, build_task


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    task: Task
    preprocessing: Preprocessing
    description: str
    """Which weights these are, in words."""


@dataclass(frozen=True)
class Opened:
    """A trained model as a function, whatever computes it."""

    forward: Callable[[Tensor], Tensor]
    device: torch.device
    task: Task
    preprocessing: Preprocessing
    description: str


def task_for(spec: RunSpec, fitted: Preprocessing) -> Task:
    return build_task(
        spec.task,
        fitted.task_type,
        fitted.classes,
        fitted.target_mean,
        fitted.target_scale,
        fitted.vocabulary,
        ClassCounts(fitted.examples, fitted.class_counts),
    )


def signature_of(fitted: Preprocessing, task: Task) -> Signature:
    return Signature(fitted.features.inputs, fitted.task_type, task.output_width, fitted.examples)


def model_for(spec: RunSpec, fitted: Preprocessing, task: Task) -> nn.Module:
    return build_model(spec.model, signature_of(fitted, task), fitted.blueprint, spec.seed)


def open_trained(spec: RunSpec) -> Trained:
    """The model of `run_dir` with the chosen `weights`, on the CPU. The run is only read."""
    assert spec.run_dir is not None
    run = RunDir(spec.run_dir)
    fitted = load_preprocessing(run, KeyFile(spec.checkpoint.key_file))
    task = task_for(spec, fitted)
    model = model_for(spec, fitted, task)
    tensors, description = read_weights(
        run, spec.checkpoint, cast(Which, spec.weights), averaged=spec.ema.delivered
    )
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise RunError(f"The weights in {run.path} do not fit its config.yaml. {error}") from None
    return Trained(model.eval(), task, fitted, description)
