"""The ranks that hold equal slices are those of MindSpore's `get_parameter_redundancy`."""

import json

import pytest
import torch
from torch import nn

from tests import support
from trainer.layout.mesh import AXES, Mesh
from trainer.layout.parallel_plan import ParallelPlan
from trainer.layout.placement import Cut, Placement
from trainer.parallel.meta_model import MetaModel
from trainer.parallel.partition import ModelStructure


@pytest.fixture(scope="module")
def cases():
    return json.loads(support.shared("mindspore/redundancy.json").read_text())["cases"]


def as_sets(groups):
    return set(map(frozenset, groups))


def mesh_of(case):
    return Mesh(**{axis: case["mesh"][axis] for axis in AXES})


class Layer(nn.Module):
    """It has the tensors that the reference's cases name."""

    def __init__(self):
        super().__init__()
        self.norm, self.column, self.row = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.register_buffer("step_count", torch.ones(()))

    def forward(self, states):
        return self.row(self.column(self.norm(states) * self.step_count))


def test_a_model_is_laid_out_as_in_mindspore(cases):
    example, parallel_plan = torch.zeros(2, 16), ParallelPlan(["*.column"], ["*.row"], ["Layer"])
    meta_model = MetaModel(lambda: nn.Sequential(Layer(), Layer()), lambda model: example)
    structure = ModelStructure(meta_model, parallel_plan, builtin_plan=False)
    named = [case for case in cases if "column.weight" in case["parameters"]]
    assert len(named) == 21
    for case in named:
        placements = structure.partition(mesh := mesh_of(case)).placements
        for name, expected in case["parameters"].items():
            found = placements[f"{case['mesh']['stage']}.{name}"].holders(mesh).values()
            assert as_sets(found) == as_sets(expected["groups"]), (case["name"], name)


def test_every_case_but_the_quirks_agrees(cases):
    sound = [case for case in cases if not case["quirk"]]
    assert len(sound) == len(cases) - 2 == 27
    for case in sound:
        matrix, first = case["device_matrix"], case["initial_rank"]
        # A matrix's axes are our innermost ones; a matrix of one axis is that of the batch.
        axes = ["tensor", "shard", "replicas"] if len(matrix) > 1 else []
        if case["mesh"]:
            mesh, stage = mesh_of(case), case["mesh"]["stage"]
        else:
            stage = first // Mesh(1, *matrix).size
            mesh = Mesh(stage + 1, **dict(zip(axes, reversed(matrix), strict=False)))
        for name, expected in case["parameters"].items():
            dims = expected["tensor_map"]
            cuts = [Cut(axes[axis], dim) for dim, axis in enumerate(dims) if axis >= 0]
            if expected["optimizer_shard"] > 1:
                # MindSpore takes the innermost ranks that are left, whichever axis they are on.
                cuts.append(Cut("shard" if cuts or mesh.tensor == 1 else "tensor", 0))
            found = Placement((48,) * len(dims), tuple(cuts), (stage,)).holders(mesh).values()
            assert as_sets(found) == as_sets(expected["groups"]), (case["name"], name)


def test_the_slices_of_a_long_axis_stay_apart():
    """MindSpore takes ranks 0 and 256 for replicas."""
    holders = Placement((260,), (Cut("shard", 0),)).holders(Mesh(shard=260))
    assert list(holders.values()) == [[rank] for rank in range(260)]
