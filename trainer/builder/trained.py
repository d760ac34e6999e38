"""A run's model, opened for use."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from trainer.builder.preprocessing_file import load_preprocessing
from trainer.checkpoint.inputs import KeyFile
from trainer.checkpoint.result import Which, read_weights
from trainer.data import Preprocessing
from trainer.errors import RunError
from trainer.models import build_model
from trainer.rundir.paths import RunDir
from trainer.runtime.calling import Forward
from trainer.schema.run import RunSpec
from trainer.tasks import Task, build_task
from trainer.tasks.wiring import connect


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

    forward: Forward
    device: torch.device
    task: Task
    preprocessing: Preprocessing
    description: str


def model_for(spec: RunSpec, fitted: Preprocessing, task: Task) -> nn.Module:
    """Build the model with its initial weights, and tell `task` what it takes."""
    model = build_model(spec.model, fitted.signature, fitted.blueprint, spec.seed)
    connect(task, model)
    return model


def open_trained(spec: RunSpec) -> Trained:
    """The model of `run_dir` with the chosen `weights`, on the CPU. The run is only read."""
    assert spec.run_dir is not None
    run = RunDir(spec.run_dir)
    fitted = load_preprocessing(run, KeyFile(spec.checkpoint.key_file))
    task = build_task(spec.task, fitted.info)
    model = model_for(spec, fitted, task)
    tensors, description = read_weights(
        run, spec.checkpoint, cast(Which, spec.weights), averaged=spec.ema.delivered
    )
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise RunError(f"The weights in {run.path} do not fit its config.yaml. {error}") from None
    return Trained(model.eval(), task, fitted, description)
