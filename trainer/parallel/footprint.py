"""The memory that each rank needs, worked out from shapes alone."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor, nn

from trainer.engine.lookups import sparse_tables
from trainer.engine.piecewise import piece_size
from trainer.layout.mesh import Mesh
from trainer.layout.placement import Layout, Placement, shape_of
from trainer.schema.run import RunSpec
from trainer.state import AVERAGE, BEST, MODEL, OPTIMIZER

Bytes = dict[str, int]
"""By what they are for."""
_Tally = Counter[tuple[Placement, int]]
"""How many tensors there are of each placement and element size."""

ON_HOST = ("best", "copies")
"""What is in the host's memory, whatever the device."""

_UPDATE_TEMPORARIES = 7
_MUON_TEMPORARIES = 5
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Footprint:
    """The bytes that one rank needs to train and to predict."""

    train: Bytes
    predict: Bytes


def footprints(
    spec: RunSpec,
    layout: Layout,
    state: Mapping[str, Tensor],
    model: nn.Module,
    units: Sequence[str],
    activations: float,
    passes: int,
) -> list[Footprint]:
    """Estimate each rank's memory.

    `units` are the modules that are gathered on their own, and `activations` the values of a pass.
    """
    mesh = layout.mesh
    distinct = {tensor: name for name, tensor in reversed(list(state.items()))}

    def tally(names: Iterable[str]) -> _Tally:
        return Counter((layout.placements[n], state[n].element_size()) for n in names)

    def under(prefix: str) -> _Tally:
        return tally(name for name in distinct.values() if name.startswith(prefix))

    parameters = {MODEL + name: parameter for name, parameter in model.named_parameters()}
    # Of these, only a batch's rows are ever gathered or have a gradient.
    tables = {MODEL + name for name in sparse_tables(model)}
    gradients = tally(n for n, p in parameters.items() if p.requires_grad and n not in tables)
    frozen = tally(name for name, parameter in parameters.items() if not parameter.requires_grad)
    stored = {
        "weights": under(MODEL),
        "gradients": gradients,
        "optimizer": under(OPTIMIZER),
        "average": under(AVERAGE),
        "best": under(BEST),
    }
    momenta = under(f"{OPTIMIZER}momentum/")
    in_units = [
        [MODEL + name for name, _ in model.get_submodule(unit).named_parameters(unit)]
        for unit in units
    ]
    rest = tally(parameters.keys() - tables - {name for names in in_units for name in names})
    unit_tallies = [tally(set(names) - tables) for names in in_units]

    @cache
    def gathered(stage: int) -> tuple[int, int]:
        """Whole weights that are there at once, and all of the stage's."""
        if mesh.shard == 1:
            return 0, 0
        unsharded = replace(mesh, shard=1)
        rank = stage * unsharded.size // mesh.pipeline
        sizes = sorted(_bytes(unit, unsharded, rank) for unit in unit_tallies)
        always = _bytes(rest, unsharded, rank)
        return always + sum(sizes[-2:]), always + sum(sizes)  # the next is fetched ahead

    @cache
    def footprint(stage: int, shard: int) -> Footprint:
        rank = stage * mesh.size // mesh.pipeline + shard * mesh.tensor
        own = {name: _bytes(tensors, mesh, rank) for name, tensors in stored.items()}
        at_once, whole_stage = gathered(stage)
        updated = own["gradients"]
        if spec.sink.compile is True:
            updated = 0
        elif mesh.splits_model or spec.optimizer.type not in ("muon", "custom"):
            piece = piece_size(updated // _FLOAT_BYTES, spec.device == "cuda")
            updated = min(updated, piece * _FLOAT_BYTES)
        # With their gradients. A pipeline's earlier stages have more passes under way.
        working = 2 * (at_once if spec.parallel.shard_weights else whole_stage)
        if spec.optimizer.type == "muon" and mesh.splits_model:
            # Its directions, and the whole matrix that this rank orthogonalizes.
            whole = max(math.prod(placement.shape) for placement, _ in momenta) * _FLOAT_BYTES
            working += _bytes(momenta, mesh, rank) + _MUON_TEMPORARIES * whole
        under_way = min(passes, mesh.pipeline - stage) / mesh.pipeline
        changing = sum(own.values()) - own["gradients"] - _bytes(frozen, mesh, rank)
        train = own | {
            "copies": _copies(spec, mesh, changing),
            "working": working + _UPDATE_TEMPORARIES * updated,
            "activations": int(activations * under_way) * _FLOAT_BYTES,
        }
        return Footprint(train, {"weights": own["weights"], "working": at_once})

    places = map(mesh.coordinates, range(mesh.size))
    return [footprint(place.pipeline, place.shard) for place in places]


def _copies(spec: RunSpec, mesh: Mesh, state: int) -> int:
    """The bytes of the state's copies: for recovery, or else for a save in the background."""
    if mesh.size == 1 or not spec.fault_tolerance.repair:
        return 0 if spec.checkpoint.background == "none" else state // mesh.replicas
    one_host = spec.parallel.nodes > 1 and mesh.size // mesh.pipeline <= spec.parallel.workers
    backs_up = mesh.splits_model and (mesh.replicas == 1 or one_host)
    # Its own snapshot; a neighbour's, and that one's successor as it arrives.
    return state * (3 if backs_up else 1)


def _bytes(tensors: _Tally, mesh: Mesh, rank: int) -> int:
    return sum(
        count * size * math.prod(shape_of(region))
        for (placement, size), count in tensors.items()
        if (region := placement.region(mesh, rank)) is not None
    )
