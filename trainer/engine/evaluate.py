"""Runs a model over examples without training it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainer.data.folds import OutOfFold
from trainer.data.sources import Rows, Source
from trainer.distributed.group import Group
from trainer.engine.batch import load
from trainer.engine.folds import Chunk, chunks_by_length, chunks_of
from trainer.engine.order import Integers
from trainer.runtime.calling import Forward, call
from trainer.runtime.device import seed_generator
from trainer.signature import POSITIONS, TARGET, DataInfo
from trainer.tasks.base import Batch, Task
from trainer.tasks.losses import ExampleLosses, example_losses
from trainer.tasks.scoring import Scores, score_batch, summarize
from trainer.tasks.token_task import TokenTask

_BRIEF_TOKENS = 64
_MOST_EXAMPLES = 512
_MOST_VALUES = 2**19
_VALUES_PER_TOKEN = 2**9
_GPU_SCALE = 8
"""A CPU is fastest on what fits its caches, and a GPU on what fills its cores."""
_ALONE = Group()


def chunk_size(data: DataInfo, device: torch.device | None = None) -> int:
    """The number of examples in a forward pass of evaluation.

    It follows from the data and the kind of device alone, so no metric depends on the workers.
    """
    # A token becomes far more numbers than a pixel or a cell does.
    values = sum(
        math.prod((field.usual_length, *field.shape[1:]) if field.usual_length else field.shape)
        * (_VALUES_PER_TOKEN if field.dtype.startswith("int") else 1)
        for name, field in data.inputs.items()
        if not (name == POSITIONS and data.target and data.target.vocabulary)
    )
    scale = _GPU_SCALE if device and device.type == "cuda" else 1
    return max(1, min(scale * _MOST_EXAMPLES, scale * _MOST_VALUES // max(values, 1)))


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generator for a block, and then give the caller's state back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_generator(device, seed)
        yield


def _chunks(data: DataInfo, examples: int) -> list[slice]:
    size = chunk_size(data)
    return [slice(start, start + size) for start in range(0, max(examples, 1), size)]


def _chunks_to_score(
    data: DataInfo, source: Source, device: torch.device, rows: Integers | None
) -> list[Chunk]:
    """Short texts go together, and so many that a chunk has as many tokens as one of long texts."""
    size = chunk_size(data, device)
    if (
        len(source.buckets) < 2
        or isinstance(source, OutOfFold)
        or (rows is not None and not rows.size)
    ):
        return list(chunks_of(source, size, rows))
    width = min(f.usual_length or f.shape[0] for f in data.inputs.values() if f.shape)
    return list(chunks_by_length(source, lambda length: size * max(1, width // length), rows))


def evaluate(
    forward: Forward,
    task: Task,
    source: Source,
    device: torch.device,
    group: Group = _ALONE,
    *,
    lockstep: bool = False,
    diagnosed: bool = False,
    rows: Integers | None = None,
    progress: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    """Compute the task's metrics over a source, or over some of its `rows`."""
    scores = score_examples(
        forward, task, source, device, group, lockstep=lockstep, rows=rows, progress=progress
    )
    return summarize(task, scores, diagnosed)


@torch.no_grad()
def score_examples(
    forward: Forward,
    task: Task,
    source: Source,
    device: torch.device,
    group: Group = _ALONE,
    *,
    lockstep: bool = False,
    rows: Integers | None = None,
    progress: Callable[[int], None] | None = None,
) -> Scores:
    """Compute the row of each example, from which the metrics follow.

    The ranks take turns at chunks, and all get the result. With `lockstep`, every rank calls
    `forward` equally often, as a sharded model needs. `progress` is told each chunk's size.
    """

    def score(chunk: Chunk) -> Scores:
        batch = load(source, chunk.places if rows is None else rows[chunk.places], device)
        with seeded(device, chunk.first):  # for a model that samples in evaluation too
            found = score_batch(task, call(chunk.through(forward), task.feed(batch)), batch)
        if progress:
            progress(len(found.rows))
        return found

    count = len(source if rows is None else rows)
    chunks = _chunks_to_score(task.data, source, device, rows)
    own = [(chunk, score(chunk)) for chunk in chunks[group.rank :: group.size]]
    idles = not own or (lockstep and len(own) * group.size < len(chunks))
    sample = score(Chunk(slice(0, 1), 0)) if idles else own[0][1]
    scores = torch.zeros(count, sample.rows.shape[1], dtype=torch.float64)
    for chunk, found in own:
        scores[chunk.places] = found.rows.cpu()
    group.sum(scores)  # exact, as each row comes from one rank
    return Scores(scores, sample.sums)


@torch.no_grad()
def losses_of(
    forward: Forward,
    task: Task,
    source: Source,
    rows: Integers,
    device: torch.device,
    brief: bool = False,
) -> ExampleLosses:
    """Compute the loss of each of some examples, and return them on the CPU.

    If `brief`, a built-in language model reads a long text only as far as its first few targets.
    """

    def losses(chosen: Rows) -> ExampleLosses:
        batch: Batch = load(source, chosen, device)
        if brief and isinstance(task, TokenTask) and task.model_scores_targets:
            first_target = int((batch[TARGET] >= 0).int().argmax(dim=-1).max())
            batch = task.shortened(batch, first_target + _BRIEF_TOKENS)
        with seeded(device, 0):
            return example_losses(task, call(forward, task.feed(batch)), batch)

    sums, counts, _ = zip(*(losses(rows[c]) for c in _chunks(task.data, len(rows))), strict=True)
    return ExampleLosses(torch.cat(sums).cpu(), torch.cat(counts).cpu(), {})
