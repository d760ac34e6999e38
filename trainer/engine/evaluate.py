"""Running a model over examples without training it."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.dataset import Split
from trainer.runtime.group import Group
from trainer.tasks.base import Task

Forward = Callable[[Tensor], Tensor]

CHUNK = 512
"""Examples per forward pass. It is fixed, so that no metric depends on the number of workers."""

_ALONE = Group()


@torch.no_grad()
def evaluate(
    forward: Forward, task: Task, split: Split, device: torch.device, group: Group = _ALONE
) -> dict[str, Any]:
    """The task's metrics over a split. The ranks take turns at chunks, and all get the result."""

    def score(start: int, size: int) -> Tensor:
        inputs = torch.tensor(split.inputs[start : start + size], device=device)
        targets = torch.tensor(split.targets[start : start + size], device=device)
        return task.score(forward(inputs), targets).cpu()

    own = {
        start: score(start, CHUNK)
        for start in range(0, len(split), CHUNK)[group.rank :: group.size]
    }
    width = (next(iter(own.values())) if own else score(0, 1)).shape[1]
    scores = torch.zeros(len(split), width, dtype=torch.float64)
    for start, rows in own.items():
        scores[start : start + CHUNK] = rows
    group.sum(scores)  # exact, as each row comes from one rank
    return task.metrics(scores)


@torch.no_grad()
def predict(forward: Forward, inputs: NDArray[Any], device: torch.device) -> Tensor:
    """The model's raw outputs, on the CPU."""
    chunks = (inputs[start : start + CHUNK] for start in range(0, max(len(inputs), 1), CHUNK))
    return torch.cat([forward(torch.tensor(chunk, device=device)).cpu() for chunk in chunks])
