"""Tells kinds of faults apart, and finds the examples behind a bad step."""

import math
from collections.abc import Iterable
from itertools import compress

import numpy as np
import torch

from trainer.data.sources import Source
from trainer.engine.evaluate import losses_of
from trainer.engine.learner import Learner
from trainer.engine.order import Integers
from trainer.runtime.calling import Forward
from trainer.tasks.base import Task
from trainer.wording import first_few, printable

_MOST_NAMED = 40
_PROBE_EXAMPLES = 7


def is_memory_error(error: BaseException) -> bool:
    """Whether the device reports an uncorrectable error. torch gives it no type of its own."""
    return "uncorrectable ECC" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch could not allocate a tensor. On the CPU that has no type of its own."""
    on_cpu = "DefaultCPUAllocator: can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


def median_loss(learner: Learner, task: Task, source: Source) -> float:
    """The median loss of a few fixed examples, which shows broken weights but no bad example."""
    rows = np.linspace(0, len(source) - 1, min(_PROBE_EXAMPLES, len(source)), dtype=np.int64)
    forward = learner.forward_with(learner.current)
    losses, counts, _ = losses_of(forward, task, source, rows, learner.device, brief=True)
    return float(
        (losses / torch.where(counts > 0, counts, 1)).nan_to_num(math.inf, math.inf).median()
    )


def describe_batch(
    forward: Forward, task: Task, source: Source, batch: Integers, device: torch.device
) -> tuple[list[int], str]:
    """List a batch's lines in the data file, and say which are most likely at fault."""
    losses = losses_of(forward, task, source, batch, device).sums
    lines, files = source.locate(batch)
    places = list(zip(files or [""] * len(lines), lines.tolist(), strict=True))
    text = f"Its examples are on lines {_listed(places)}{'' if files else ' of the data'}."
    nonfinite = ~losses.isfinite()
    if nonfinite.all():
        text += " None has a finite loss, so training has probably diverged."
    elif nonfinite.any():
        text += f" The loss is not finite for {_listed(compress(places, nonfinite))}."
    else:
        worst = int(losses.argmax())
        place, loss = _listed([places[worst]]), float(losses[worst])
        text += f" Line {place} has the highest loss, {loss:.4g}."
    return sorted(lines.tolist()), text


def _listed(places: Iterable[tuple[str, int]]) -> str:
    named = [f"{line} of {printable(file)}" if file else line for file, line in sorted(places)]
    return first_few(named, _MOST_NAMED)
