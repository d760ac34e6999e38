"""Accepts a layout, or refuses it with the nearest ones that work."""

import math
from collections.abc import Iterator
from itertools import islice

from trainer.errors import InputError, Problem, refuse
from trainer.layout.mesh import Mesh
from trainer.models import MAX_PARAMETERS
from trainer.parallel.partition import ModelStructure, Partition
from trainer.schema.parallel import DEGREES, ParallelSpec
from trainer.wording import counted

_SUGGESTIONS = 3
_MOST_TRIED = 200


def choose(structure: ModelStructure, spec: ParallelSpec, batch_size: int) -> Partition:
    """Partition the model as `spec` asks, or raise an `InputError` that suggests other layouts."""
    try:
        if spec.ranks % spec.ranks_per_copy:
            factors = [f"{n}={getattr(spec, n)}" for n in DEGREES if getattr(spec, n) > 1]
            raise refuse(
                "parallel.workers",
                f"One copy of the model takes {spec.ranks_per_copy:,} workers "
                f"({' × '.join(factors)}), and that does not divide the run's {spec.ranks:,}.",
            )
        return _partition(structure, spec.mesh(), batch_size)
    except InputError as error:
        *others, last = error.problems
        nearest = list(islice(_working(structure, spec, batch_size), _SUGGESTIONS))
        hint = "\n  ".join(["\nThe nearest layouts that work:", *nearest]) if nearest else ""
        if nearest and (spec.columns or spec.layers):
            hint = "\nPatterns on the command line must go when their degree is 1." + hint
        raise InputError(*others, Problem(last.subject, last.reason + hint)) from None


def _partition(structure: ModelStructure, mesh: Mesh, batch_size: int) -> Partition:
    partition = structure.partition(mesh)
    if mesh.batch_parts > batch_size:
        parts = f"{mesh.batch_parts:,} parts (replicas × shard)"
        raise refuse("batch_size", f"A batch of {counted(batch_size, 'example')} makes no {parts}.")
    if (trained := partition.most_parameters(trained_only=True)) > MAX_PARAMETERS:
        raise refuse(
            "parallel.shard",
            f"A worker would train {trained:,} parameters; the limit is 2^31.",
        )
    return partition


def _working(structure: ModelStructure, spec: ParallelSpec, batch_size: int) -> Iterator[str]:
    """Yield the command-line words of layouts that work, nearest first.

    The first keeps the asked degrees, on as many workers as they need. The rest keep the workers.
    """
    asked = spec.mesh()
    step = math.lcm(spec.ranks_per_copy, spec.nodes)
    enough = -(-spec.ranks // step) * step
    meshes = [Mesh(asked.pipeline, enough // spec.ranks_per_copy, asked.shard, asked.tensor)]
    meshes += sorted(_meshes_of(spec.ranks), key=lambda mesh: _distance(mesh, asked))
    for mesh in list(dict.fromkeys(meshes))[:_MOST_TRIED]:
        try:
            _partition(structure, mesh, batch_size)
        except InputError:
            continue
        keys = {name: getattr(mesh, name) for name in DEGREES}
        words = [f"parallel.{n}={d}" for n, d in keys.items() if d > 1 or getattr(asked, n) > 1]
        yield " ".join([f"parallel.workers={mesh.size // spec.nodes}", *words])


def _meshes_of(ranks: int) -> Iterator[Mesh]:
    for pipeline in _divisors(ranks):
        for tensor in _divisors(ranks // pipeline):
            for shard in _divisors(ranks // pipeline // tensor):
                yield Mesh(pipeline, ranks // (pipeline * tensor * shard), shard, tensor)


def _divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def _distance(mesh: Mesh, asked: Mesh) -> float:
    """How far a mesh is from the one asked for, in its degrees and in what a worker holds."""
    ratios = [math.log2(getattr(mesh, name) / getattr(asked, name)) for name in DEGREES]
    return sum(map(abs, ratios)) + abs(sum(ratios))
