"""Describing a plan's layout without starting workers."""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Self

from trainer.builder.plan import Plan
from trainer.checkpoint.format.regions import format_region
from trainer.checkpoint.format.tensors import dtype_name
from trainer.layout.mesh import Mesh
from trainer.layout.placement import Placement
from trainer.parallel.footprint import Footprint, footprints
from trainer.parallel.state_layout import layout_of
from trainer.state import MODEL


@dataclass(frozen=True)
class LayoutReport:
    """Which ranks hold each tensor, and the memory that each rank needs."""

    mesh: Mesh
    placements: dict[str, Placement]
    """Of the model's tensors, by their plain names."""
    dtypes: dict[str, str]
    first_layers: list[str]
    """Of each stage of a pipeline."""
    memory: list[Footprint]
    """By rank."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        partition, state = plan.partition, plan.whole_state
        layout = plan.layout or layout_of(plan.spec.parallel.mesh(), {}, state)
        mesh, division = layout.mesh, plan.division(plan.ranks)
        names = list(plan.model.state_dict())
        units = partition.units if partition and mesh.shard > 1 else []
        activations = plan.cost.activations * division.micro
        if plan.spec.recompute is True:
            activations = min(activations, plan.cost.recomputed_activations * division.micro)
        firsts = []
        if partition and mesh.pipeline > 1:
            firsts = [partition.structure.whole.layers[start].name for start in partition.starts]
        return cls(
            mesh,
            {name: layout.placements[MODEL + name] for name in names},
            {name: dtype_name(state[MODEL + name].dtype) for name in names},
            firsts,
            footprints(plan.spec, layout, state, plan.model, units, activations, division.passes),
        )

    def as_json(self) -> dict[str, Any]:
        @cache
        def slices(placement: Placement) -> list[dict[str, Any]]:
            holders = placement.holders(self.mesh).items()
            return [{"region": format_region(region), "ranks": ranks} for region, ranks in holders]

        tensors = {
            name: {
                "shape": placement.shape,
                "dtype": self.dtypes[name],
                "cuts": [asdict(cut) for cut in placement.cuts],
                "stages": placement.stages or list(range(self.mesh.pipeline)),
                "slices": slices(placement),
            }
            for name, placement in self.placements.items()
        }
        ranks = [
            {"rank": rank, "place": self.mesh.coordinates(rank)._asdict(), **vars(footprint)}
            for rank, footprint in enumerate(self.memory)
        ]
        return {
            "mesh": asdict(self.mesh),
            "first_layers": self.first_layers,
            "tensors": tensors,
            "ranks": ranks,
        }
