"""Muon's directions for a rank's slices, which the ranks compute together from whole matrices."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.layout.mesh import Axis
from trainer.layout.placement import Placement
from trainer.optim.matrices import Matrix
from trainer.optim.muon import Muon
from trainer.optim.optimizer import by_name
from trainer.parallel.learner import ShardedLearner
from trainer.parallel.slices import paired

STACK = 2**21
"""The most weights that are exchanged at once, unless one parameter has more."""


class _Stack(NamedTuple):
    """Parameters of one shape that are divided alike."""

    names: list[str]
    placement: Placement
    matrix: Matrix


class ShardedMuon:
    """Shares out the orthogonalizing among the ranks that divide the matrices.

    In each round every rank collects one stack, orthogonalizes it, and sends it back. So a rank
    holds only a few whole matrices at a time. It changes no state, and comes before the update.
    """

    def __init__(self, muon: Muon, learner: ShardedLearner) -> None:
        self._muon = muon
        self._learner = learner
        muon.directions = torch.zeros_like(learner.slots[0])
        self._directions = by_name(muon.directions, muon.matrix_shapes)
        self._momenta = by_name(learner.slots[0], muon.matrix_shapes)
        self._rounds = list(self._plan())

    def prepare(self, gradients: Mapping[str, Tensor], counted: float, squares: float) -> None:
        """Fill in the directions, given this rank's addends to the count and the squared norm.

        A collective. The gradient is still a sum, so it is scaled here as the update will scale it.
        """
        learner = self._learner
        own = torch.tensor([counted, squares], dtype=torch.float64)
        divisor, total = learner.relay.group.gather(own).sum(0).float().to(learner.device)
        if learner.scaler:
            divisor = divisor * learner.scaler.factor(learner.update_state.scaling)
        scale = self._muon.clipping(total.sqrt() / divisor) / divisor
        for axes, stacks in self._rounds:
            self._round(learner.relay.along(*axes), stacks, gradients, scale)

    def _round(
        self, group: Group, stacks: list[_Stack], gradients: Mapping[str, Tensor], scale: Tensor
    ) -> None:
        muon, mine = self._muon, scale.new_empty(0)
        for owner, stack in enumerate(stacks):
            whole = self._zeros(stack)
            for name, one in zip(stack.names, whole, strict=True):
                momentum, gradient = self._momenta[name].clone(), gradients[name] * scale
                ahead = muon.look_ahead(momentum, gradient, muon.spec.momentum)
                for target, source in self._paired(one, ahead, stack):
                    target.copy_(source)
            group.sum(whole)
            mine = whole if owner == group.rank else mine
        if group.rank < len(stacks):
            mine = muon.direction_of(mine.view(-1, *stacks[group.rank].matrix)).view(mine.shape)
        for owner, stack in enumerate(stacks):
            whole = mine if owner == group.rank else self._zeros(stack)
            group.broadcast(whole, owner)
            for name, one in zip(stack.names, whole, strict=True):
                for source, target in self._paired(one, self._directions[name], stack):
                    target.copy_(source)

    def _plan(self) -> Iterator[tuple[tuple[Axis, ...], list[_Stack]]]:
        """Yield each round: the axes along which its matrices are divided, and a stack a rank."""
        relay, alike = self._learner.relay, dict[tuple[Placement, Matrix], list[str]]()
        for name, placement in self._learner.partition.held(relay.place.pipeline).items():
            if name in self._muon.matrix_shapes:
                alike.setdefault((placement, self._muon.matrices[name]), []).append(name)
        for (placement, matrix), names in alike.items():
            axes = tuple(cut.axis for cut in placement.cuts)
            ranks = len(relay.mesh.neighbours(relay.rank, *axes))
            fitting = max(STACK // torch.Size(placement.shape).numel(), 1)
            size = min(fitting, -(-len(names) // ranks))
            starts = range(0, len(names), size)
            stacks = [_Stack(names[at : at + size], placement, matrix) for at in starts]
            for at in range(0, len(stacks), ranks):
                yield axes, stacks[at : at + ranks]

    def _zeros(self, stack: _Stack) -> Tensor:
        return self._learner.weights.new_zeros(len(stack.names), *stack.placement.shape)

    def _paired(
        self, whole: Tensor, local: Tensor, stack: _Stack
    ) -> Iterator[tuple[Tensor, Tensor]]:
        relay = self._learner.relay
        return paired(whole, local, stack.placement.region(relay.mesh, relay.rank) or ())
