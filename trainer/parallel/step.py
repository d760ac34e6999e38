"""A step of a sharded model. Every collective comes before the update, which is local."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trainer.engine.batch import MicroBatch
from trainer.engine.lookups import RowSums
from trainer.engine.piecewise import PiecewiseUpdate
from trainer.engine.step import Operands
from trainer.engine.update import Contribution, change_of
from trainer.optim.muon import Muon
from trainer.parallel.learner import ShardedLearner
from trainer.parallel.muon import ShardedMuon
from trainer.parallel.passes import Passes, PassResults
from trainer.schema.run import RunSpec
from trainer.tasks.base import Task


class RankSums(NamedTuple):
    """One rank's addends to the numbers that all ranks need for the update."""

    loss: float
    counted: float
    squares: float
    terms: Sequence[float] = ()

    def flat(self) -> list[float]:
        return [self.loss, self.counted, self.squares, *self.terms]

    @classmethod
    def of(cls, flat: Sequence[float]) -> Self:
        return cls(flat[0], flat[1], flat[2], flat[3:])


class ShardedStep:
    """Computes this rank's slice of a batch's gradient, and updates its slice of the weights."""

    def __init__(self, spec: RunSpec, learner: ShardedLearner, task: Task) -> None:
        self._task = task
        self.gradient = torch.zeros_like(learner.weights)
        self.gradients = {
            name: view
            for name, view in learner.by_name(self.gradient).items()
            if name in learner.current
        }
        self.rows: dict[str, RowSums] = {}
        """The gradient of this rank's part of each embedding table."""
        self.probes = (0.0, 0.0)
        """Finite if this rank's own loss is, and its gradient before replicas added theirs."""
        self._spec = spec
        self._learner = learner
        self._passes = Passes(spec, learner, task)
        optimizer = learner.optimizer
        self._muon = ShardedMuon(optimizer, learner) if isinstance(optimizer, Muon) else None
        self._piecewise = PiecewiseUpdate(learner, spec.fault_tolerance.spike_factor)
        self._changes: list[Tensor] = []
        self._has_buffers = len(learner.partition.placements) > len(
            list(learner.model.named_parameters(remove_duplicate=False))
        )

    def reduce(self, batches: Sequence[MicroBatch], fault: Tensor) -> RankSums:
        """Leave this rank's slice of the whole batch's gradient in `gradient`. A collective.

        `fault` is a factor on this rank's loss: 1, unless one is injected.
        """
        learner, relay = self._learner, self._learner.relay
        passed = self._run(batches)
        sums = passed.sums
        loss, count = float(sum(s.loss for s in sums)), float(sum(s.counted for s in sums))
        logged = range(len(self._task.logged_terms))
        terms = [float(sum(s.terms[at] for s in sums)) / relay.mesh.tensor for at in logged]
        own_rows = learner.network.lookups.own_gradients()
        if float(fault) != 1:
            self.gradient.mul_(fault)
            loss *= float(fault)
        may_overflow = learner.scaler and learner.scaler.spec.drop_overflow_update
        own = [self.gradient, *(rows.values for rows in own_rows.values())]
        self.probes = loss, 0.0 if may_overflow else sum(float(each.sum()) for each in own)
        relay.along("replicas").sum(self.gradient)
        squares = torch.zeros((), device=learner.device)
        for name, gradient in self.gradients.items():
            squares += self._complete(name, gradient)
        self.rows = learner.network.lookups.total(own_rows)
        for rows in self.rows.values():
            squares += rows.squares / (relay.mesh.replicas * relay.mesh.tensor)
        if self._has_buffers:
            self._changes = self._buffer_changes(passed)
        # The ranks of a tensor group all have the same loss.
        return RankSums(loss / relay.mesh.tensor, count / relay.mesh.tensor, float(squares), terms)

    def prepare_update(self, share: RankSums) -> None:
        """Do the part of the update that needs other ranks, and changes no state. A collective."""
        if self._muon:
            self._muon.prepare(self.gradients, share.counted, share.squares)

    def finish(self, on: Operands, total: RankSums) -> None:
        """Update this rank's slices, given the sums over all ranks."""
        loss, count, squares, *terms = torch.tensor(total.flat(), device=self._learner.device)
        whole = Contribution(self.gradient, self._changes, loss, count, terms)
        applied = self._piecewise.apply(on.state, on.step_tables, whole, squares)
        self._learner.embeddings.update(on.state, self.rows, applied)

    def _run(self, batches: Sequence[MicroBatch]) -> PassResults:
        learner, network = self._learner, self._learner.network
        network.point_at(learner.current)
        network.lookups.forget()
        self.gradient.zero_()
        scale = learner.scaler.factor(learner.update_state.scaling) if learner.scaler else None
        try:
            with network.adding_gradients_to(self.gradients):
                return self._passes.run(batches, scale)
        except Exception:
            learner.rebuild_network()
            self._passes = Passes(self._spec, learner, self._task)
            raise
        finally:
            learner.relay.check()

    def _complete(self, name: str, gradient: Tensor) -> Tensor:
        """Sum a gradient where FSDP2 has not. Returns this rank's share of its squared norm."""
        relay, placement = self._learner.relay, self._learner.partition.placements[name]
        mesh, axes = relay.mesh, {cut.axis for cut in placement.cuts}
        copies = mesh.replicas * (1 if "tensor" in axes else mesh.tensor)
        if name in self._learner.partition.structure.partial:
            relay.along("tensor").sum(gradient)
        if "shard" not in axes:
            relay.along("shard").sum(gradient)
            copies *= mesh.shard
        if placement.stages and len(placement.stages) > 1:
            line = mesh.neighbours(relay.rank, "pipeline")
            relay.group.subgroup([line[stage] for stage in placement.stages]).sum(gradient)
            copies *= len(placement.stages)
        return gradient.square().sum() / copies

    def _buffer_changes(self, passed: PassResults) -> list[Tensor]:
        learner, relay = self._learner, self._learner.relay
        counts = torch.zeros(len(passed.buffers), device=learner.device)
        if passed.sums:
            counts = torch.stack([sums.counted for sums in passed.sums])
        relay.along("pipeline").sum(counts)
        if not learner.buffers:
            return []
        changes = sum(
            torch.cat([change_of(old, new[n]).flatten() for n, old in learner.buffers.items()])
            * count
            for new, count in zip(passed.buffers, counts, strict=True)
        )
        assert isinstance(changes, Tensor)
        relay.along("replicas", "shard").sum(changes)
        return list(changes.split([buffer.numel() for buffer in learner.buffers.values()]))
