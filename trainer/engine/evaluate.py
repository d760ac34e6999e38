"""Running a model over examples without training it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.dataset import Split
from trainer.runtime.group import Group
from trainer.tasks.base import Task

Forward = Callable[[Tensor], Tensor]

_MOST_EXAMPLES = 512
_MOST_VALUES = 2**19
_MOST_TOKENS = 2**10

_ALONE = Group()


def chunk_size(inputs: NDArray[Any]) -> int:
    """Examples in a forward pass. It follows from the data, so no metric depends on the workers."""
    # A token becomes far more numbers than a pixel or a cell does.
    budget = _MOST_TOKENS if inputs.dtype.kind == "i" else _MOST_VALUES
    return max(1, min(_MOST_EXAMPLES, budget // math.prod(inputs.shape[1:])))


def _chunks(inputs: NDArray[Any]) -> list[slice]:
    size = chunk_size(inputs)
    return [slice(start, start + size) for start in range(0, max(len(inputs), 1), size)]


@torch.no_grad()
def evaluate(
    forward: Forward,
    task: Task,
    split: Split,
    device: torch.device,
    group: Group = _ALONE,
    lockstep: bool = False,
) -> dict[str, Any]:
    """The task's metrics over a split. The ranks take turns at chunks, and all get the result.

    With `lockstep`, every rank calls `forward` equally often, as a split model needs.
    """

    def score(rows: slice) -> Tensor:
        inputs = torch.tensor(split.inputs[rows], device=device)
        targets = torch.tensor(split.targets[rows], device=device)
        return task.score(forward(inputs[:, : split.bucket_of(rows)]), targets).cpu()

    chunks = _chunks(split.inputs)
    own = [(rows, score(rows)) for rows in chunks[group.rank :: group.size]]
    idles = not own or (lockstep and len(own) * group.size < len(chunks))
    width = (score(slice(1)) if idles else own[0][1]).shape[1]
    scores = torch.zeros(len(split), width, dtype=torch.float64)
    for rows, found in own:
        scores[rows] = found
    group.sum(scores)  # exact, as each row comes from one rank
    return task.metrics(scores)


@torch.no_grad()
def predict(
    forward: Forward,
    inputs: NDArray[Any],
    device: torch.device,
    lengths: NDArray[Any] | None = None,
) -> Tensor:
    """The model's raw outputs, on the CPU. `lengths` are as in a `Split`."""

    def outputs(rows: slice) -> Tensor:
        length = None if lengths is None else lengths[rows].max()
        return forward(torch.tensor(inputs[rows, :length], device=device)).cpu()

    return torch.cat([outputs(rows) for rows in _chunks(inputs)])
