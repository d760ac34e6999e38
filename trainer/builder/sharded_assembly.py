"""The objects that one worker of a sharded model trains with."""

import torch

from trainer.builder.assembly import Assembly
from trainer.builder.plan import Plan
from trainer.distributed.group import Group
from trainer.parallel.learner import ShardedLearner
from trainer.parallel.partition import Partition
from trainer.parallel.sink import ShardedSink
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.device import keep_no_freed_memory

_MANY_PARAMETERS = 2**24
"""On one rank. From here on, memory counts for more than the time to fault pages in again."""


def warm_up(partition: Partition) -> None:
    """Compute the cached values that all ranks need, before the workers are forked."""
    _ = partition.structure.meta_model.initial, partition.placements, partition.units


class ShardedAssembly(Assembly):
    """The assembly of a worker that holds a part of the model. `take_rank` builds its learner."""

    learner: ShardedLearner

    def __init__(self, plan: Plan, device: torch.device, heartbeat: Heartbeat) -> None:
        super().__init__(plan, heartbeat)
        self._device = device
        self._rank: int | None = None
        if plan.partition and plan.partition.most_parameters() >= _MANY_PARAMETERS:
            keep_no_freed_memory()

    def take_rank(self, rank: int, initial: bool = True) -> None:
        """Get a new learner if the rank is new: with the initial values, or zeros."""
        if rank == self._rank:
            return
        plan, self._rank = self.plan, None
        assert plan.partition is not None
        self.learner = ShardedLearner(plan.spec, plan.partition, plan.optimizer, rank, self._device)
        if initial:
            self.learner.initialize()
        source, division = plan.dataset.train, plan.division(plan.ranks)
        self._sink = ShardedSink(
            plan.spec, self.learner, plan.task, source, division, self.heartbeat
        )
        self._rank = rank

    def bind(self, group: Group) -> Group:
        self.learner.relay.bind(group)
        return self.learner.relay.along("replicas", "shard")

    def sink(self, ranks: int) -> ShardedSink:
        return self._sink
