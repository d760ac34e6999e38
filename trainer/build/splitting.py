"""From a spec to a model laid over its mesh. Importing this module takes a second or two."""

from functools import partial

from torch import nn

from trainer.data import Preprocessing
from trainer.layout.seams import Seams
from trainer.models import construct_model, seams_of
from trainer.parallel.choice import choose
from trainer.parallel.partition import Anatomy, Partition
from trainer.parallel.sketch import Sketch
from trainer.runtime.calling import Inputs
from trainer.spec.run import RunSpec
from trainer.tasks.base import Batch, Task
from trainer.tasks.wiring import connect


def sketch_for(spec: RunSpec, fitted: Preprocessing, task: Task, batch: Batch) -> Sketch:
    def example_for(model: nn.Module) -> Inputs:
        connect(task, model)
        return task.feed(batch)

    build = partial(construct_model, spec.model, fitted.signature, fitted.blueprint, spec.seed)
    return Sketch(build, example_for)


def partition_for(spec: RunSpec, sketch: Sketch, batch_size: int) -> Partition:
    """Patterns in the config take the place of the model's own."""
    parallel, own = spec.parallel, seams_of(spec.model)
    vouched = not (parallel.columns or parallel.rows)
    seams = Seams(
        columns=own.columns if vouched else parallel.columns,
        rows=own.rows if vouched else parallel.rows,
        layers=parallel.layers or own.layers,
        fused=own.fused if vouched or parallel.rows else {},
        counts=own.counts if vouched else {},
    )
    return choose(Anatomy(sketch, seams, vouched), parallel, batch_size)
