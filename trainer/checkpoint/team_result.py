"""The whole weights of a split model, which pass through the leader one tensor at a time."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from trainer.checkpoint.regions import whole
from trainer.checkpoint.streaming import ReadTarget
from trainer.checkpoint.tensors import DTYPES, WholeWeights, dtype_name, untie
from trainer.layout.placement import Layout, shape_of
from trainer.runtime.collectives import announce, poll, raw
from trainer.runtime.group import Group
from trainer.state import MODEL


def with_whole_weights(
    slices: Mapping[str, Tensor],
    layout: Layout,
    group: Group,
    use: Callable[[WholeWeights], object],
) -> None:
    """A collective. `slices` are under the model's plain names; only the leader calls `use`."""
    dtypes: dict[str, str] = {}
    tied: dict[str, str] = {}
    own = {name: dtype_name(tensor.dtype) for name, tensor in slices.items()}, untie(slices)[1]
    for their_dtypes, their_ties in poll(group, own):
        dtypes |= their_dtypes
        tied |= their_ties

    def fetch(name: str) -> Tensor:
        placement, dtype = layout.placements[MODEL + announce(group, name)], DTYPES[dtypes[name]]
        target = ReadTarget(whole(placement.shape), torch.empty(placement.shape, dtype=dtype))
        for region, (source, *_) in placement.holders(layout.mesh).items():
            part = torch.empty(shape_of(region), dtype=dtype) if source else slices[name]
            if source:
                group.receive(raw(part), source)
            target.take(region, part.detach())
        return target.tensor

    if group.leads:
        shapes = {name: layout.placements[MODEL + name].shape for name in dtypes.keys() - tied}
        outline = {
            name: (dtypes[name], shape, math.prod(shape) * DTYPES[dtypes[name]].itemsize)
            for name, shape in shapes.items()
        }
        use(WholeWeights(outline, tied, fetch))
        announce(group, None)
        return
    while (name := announce(group, None)) is not None:
        holders = layout.placements[MODEL + name].holders(layout.mesh).values()
        if any(ranks[0] == group.rank for ranks in holders):
            group.send(raw(slices[name].cpu()), 0)
