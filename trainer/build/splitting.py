"""From a spec to a model laid over its mesh. Importing this module takes a second or two."""

from functools import partial

from torch import Tensor

from trainer.layout.seams import Seams
from trainer.models import Blueprint, construct_model, seams_of
from trainer.parallel.choice import choose
from trainer.parallel.partition import Anatomy, Partition
from trainer.parallel.sketch import Sketch
from trainer.signature import Signature
from trainer.spec.run import RunSpec


def sketch_for(
    spec: RunSpec, signature: Signature, blueprint: Blueprint, example: Tensor
) -> Sketch:
    return Sketch(partial(construct_model, spec.model, signature, blueprint, spec.seed), example)


def partition_for(spec: RunSpec, sketch: Sketch, example: Tensor, batch_size: int) -> Partition:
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
    return choose(Anatomy(sketch, seams, example, vouched), parallel, batch_size)
