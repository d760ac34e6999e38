"""Divides a run's model among workers for `eval` or `predict`. Each reads only its slices."""

from typing import cast

import torch
from torch import Tensor

from trainer.builder.sharding import meta_model_for, partition_for
from trainer.checkpoint.format.regions import Slice
from trainer.checkpoint.result import Which, read_weights
from trainer.data import Preprocessing
from trainer.distributed.collectives import gather_json
from trainer.distributed.group import Group
from trainer.errors import InputError, Problem, RunError
from trainer.parallel.partition import Partition
from trainer.rundir.paths import RunDir
from trainer.schema.checks import ANSWERING_MODES
from trainer.schema.run import RunSpec
from trainer.signature import Field
from trainer.tasks import Task
from trainer.tasks.wiring import without_label

_ATTEMPTS = 5


def partition_to_serve(spec: RunSpec, fitted: Preprocessing, task: Task) -> Partition:
    """Lay the model out over the workers, by a batch like those that the mode will give it."""
    fields, target = dict(task.data.inputs), task.data.target
    if target and spec.mode not in ANSWERING_MODES:
        fields[target.field] = Field(target.shape, "int64" if target.classes else "float32")
    batch = {n: torch.ones(2, *f.shape, dtype=getattr(torch, f.dtype)) for n, f in fields.items()}
    if spec.mode not in ANSWERING_MODES:
        return partition_for(spec, meta_model_for(spec, fitted, task, batch), spec.parallel.ranks)
    with without_label(task, "predict"):
        meta_model = meta_model_for(spec, fitted, task, batch)
    with without_label(task, "predict"):  # now that the task knows what `forward` takes
        return partition_for(spec, meta_model, spec.parallel.ranks)


def read_own_slices(
    spec: RunSpec, partition: Partition, group: Group
) -> tuple[dict[str, Tensor], str]:
    """Read this rank's part of `weights`, and say which they are. A collective: all fail alike."""
    assert spec.run_dir is not None
    run, which = RunDir(spec.run_dir), cast(Which, spec.weights)
    slices = {
        name: Slice(placement.shape, region)
        for name, placement in partition.placements.items()
        if (region := placement.region(partition.mesh, group.rank)) is not None
    }
    for _ in range(_ATTEMPTS):
        tensors, outcome = dict[str, Tensor](), dict[str, object]()
        try:
            tensors, words = read_weights(run, spec.checkpoint, which, slices, spec.ema.delivered)
            outcome["read"] = words
        except InputError as error:
            outcome["problems"] = [vars(problem) for problem in error.problems]
        except RunError as error:
            outcome["failure"] = str(error)
        outcomes = gather_json(group, outcome)
        for found in outcomes:
            if "problems" in found:
                raise InputError(*(Problem(**problem) for problem in found["problems"]))
            if "failure" in found:
                raise RunError(found["failure"])
        # A live run may have saved in between, or a file that only some ranks open is damaged.
        if len(read := sorted({found["read"] for found in outcomes})) == 1:
            return tensors, read[0]
    raise RunError(
        f"The workers found different weights: {' and '.join(read)}. Choose with weights=STEP."
    )
