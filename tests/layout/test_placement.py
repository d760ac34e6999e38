"""Regions and holders, against `torch.chunk` and a look at every rank."""

import random

import torch

from trainer.layout.mesh import Mesh
from trainer.layout.placement import Cut, Placement, shape_of
from trainer.parallel.slices import paired


def chunk(tensor, cut, index, degree):
    sections = tensor.chunk(cut.sections, cut.dim)
    pieces = [(*s.chunk(degree, cut.dim), *[s.narrow(cut.dim, 0, 0)] * degree) for s in sections]
    return torch.cat([piece[index] for piece in pieces], cut.dim)


def test_each_value_is_in_one_slice_and_a_slice_is_what_torch_would_cut():
    draw = random.Random(0)
    for _ in range(100):
        mesh = Mesh(*(draw.randint(1, 3) for _ in range(4)))
        shape = (3 * mesh.tensor * draw.randint(1, 3), mesh.tensor * draw.randint(1, 2))
        cuts = draw.choice([[], [Cut("tensor", 1)], [Cut("tensor", 0)], [Cut("tensor", 0, 3)]])
        cuts += draw.choice([[], [Cut("shard", 0)]])
        stages = draw.choice([None, (0,), tuple(sorted({0, mesh.pipeline - 1}))])
        placement = Placement(shape, tuple(cuts), stages)
        whole = torch.arange(shape[0] * shape[1]).view(shape)
        holders, values = {}, {}
        for rank in range(mesh.size):
            place, region = mesh.coordinates(rank), placement.region(mesh, rank)
            assert (region is None) == (stages is not None and place.pipeline not in stages)
            if region is None:
                continue
            expected, local = whole, whole.new_empty(shape_of(region))
            for cut in cuts:
                expected = chunk(expected, cut, getattr(place, cut.axis), mesh.degree(cut.axis))
            for source, target in paired(whole, local, region):
                target.copy_(source)
            assert torch.equal(local, expected)
            if local.numel():
                holders.setdefault(region, []).append(rank)
                values[region] = local.flatten()
        assert list(placement.holders(mesh).items()) == list(holders.items())
        assert torch.equal(torch.cat(list(values.values())).sort().values, whole.flatten())
