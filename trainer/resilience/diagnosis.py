"""Saying what a fault was."""

import math

import numpy as np
import torch

from trainer.data.dataset import Split
from trainer.engine.evaluate import Forward, predict
from trainer.engine.learner import Learner
from trainer.engine.order import Integers
from trainer.tasks.base import Task
from trainer.wording import first_few

_MOST_NAMED = 40
_GAUGE_EXAMPLES = 7


def is_memory_error(error: BaseException) -> bool:
    """Whether the device reports an uncorrectable error. torch gives it no type of its own."""
    return "uncorrectable ECC" in str(error)


def middle_loss(learner: Learner, task: Task, split: Split) -> float:
    """The median loss of a few fixed examples: it shows broken weights, but no broken example."""
    rows = np.linspace(0, len(split) - 1, min(_GAUGE_EXAMPLES, len(split)), dtype=np.int64)
    outputs = predict(learner.forward_with(learner.current), split.inputs[rows], learner.device)
    losses, counts = task.losses(outputs, torch.from_numpy(split.targets[rows]))
    return float((losses / counts.clamp(min=1)).nan_to_num(math.inf, math.inf).median())


def describe_batch(
    forward: Forward, task: Task, split: Split, batch: Integers, device: torch.device
) -> tuple[list[int], str]:
    """The batch's lines in the data file, and in words those that are most likely at fault."""
    outputs = predict(forward, split.inputs[batch], device)
    losses, _ = task.losses(outputs, torch.from_numpy(split.targets[batch]))
    lines = torch.from_numpy(split.origins[batch])
    text = f"Its examples are on lines {_listed(lines)} of the data."
    nonfinite = ~losses.isfinite()
    if nonfinite.all():
        text += " None has a finite loss, so training has probably diverged."
    elif nonfinite.any():
        text += f" The loss is not finite for {_listed(lines[nonfinite])}."
    else:
        worst = int(losses.argmax())
        text += f" Line {int(lines[worst])} has the highest loss, {float(losses[worst]):.4g}."
    return sorted(lines.tolist()), text


def _listed(lines: torch.Tensor) -> str:
    return first_few(sorted(lines.tolist()), _MOST_NAMED)
