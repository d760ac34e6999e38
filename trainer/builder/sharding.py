"""Dividing a model among the ranks of its mesh. Importing this module takes a second or two."""

from functools import partial

from torch import nn

from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.models import construct_model, parallel_plan_of
from trainer.parallel.choice import choose
from trainer.parallel.meta_model import MetaModel
from trainer.parallel.partition import ModelStructure, Partition
from trainer.runtime.calling import Inputs
from trainer.schema.run import RunSpec
from trainer.tasks.base import Batch, Task
from trainer.tasks.wiring import connect

_NEVER_DIVIDED = {
    "preference": "A run on preferences",
    "similarity": "A run on similarity",
    "seq2seq": "An encoder-decoder",
}


def meta_model_for(spec: RunSpec, fitted: Preprocessing, task: Task, batch: Batch) -> MetaModel:
    """Build the model on the meta device, with `batch` as the example to trace."""
    if fitted.folds:
        raise refuse(
            "data.fold",
            "The models of data.fold=all cannot be divided by parallel.shard, tensor or pipeline. "
            "Use whole workers, or in a new run data.valid=0.2.",
        )
    if run := _NEVER_DIVIDED.get(fitted.label_kind):
        raise refuse(
            "parallel",
            f"{run} cannot be divided by parallel.shard, tensor or pipeline. Use whole workers, "
            "with model.lora to save memory.",
        )

    def example_for(model: nn.Module) -> Inputs:
        connect(task, model)
        return task.feed(batch)

    build = partial(construct_model, spec.model, fitted.signature, fitted.blueprint, spec.seed)
    return MetaModel(partial(build, keep_eval=spec.task.has_own_loss), example_for)


def partition_for(spec: RunSpec, meta_model: MetaModel, batch_size: int) -> Partition:
    """Choose how to divide the model. Patterns in the config replace the model's own."""
    parallel, own = spec.parallel, parallel_plan_of(spec.model)
    vouched = not (parallel.columns or parallel.rows)
    parallel_plan = ParallelPlan(
        columns=own.columns if vouched else parallel.columns,
        rows=own.rows if vouched else parallel.rows,
        layers=parallel.layers or own.layers,
        fused=own.fused if vouched or parallel.rows else {},
        partial=own.partial if vouched else (),
        counts=own.counts if vouched else {},
    )
    return choose(ModelStructure(meta_model, parallel_plan, vouched), parallel, batch_size)
