"""The sink of a worker that holds a part of the model."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.batch import MicroBatch, gather
from trainer.engine.order import Division
from trainer.engine.shard_checksum import ShardChecksum, ShardCorruptedError
from trainer.engine.sink import InterruptCheck, Sink
from trainer.engine.timeline import Timeline
from trainer.engine.update import Update
from trainer.optim.schedules import Schedule
from trainer.parallel.learner import ShardedLearner
from trainer.parallel.step import RankSums, ShardedStep
from trainer.process.heartbeat import Heartbeat
from trainer.schema.run import RunSpec
from trainer.tasks.base import Task


class _ShardStatus(NamedTuple):
    """What a rank tells all others in a step's last collective, before its `RankSums`."""

    loss_probe: float
    gradient_probe: float
    wants_to_end: float
    corrupt: float


class ShardedSink(Sink):
    """Runs each step eagerly: all its collectives first, and then an update that is local."""

    def __init__(
        self,
        spec: RunSpec,
        learner: ShardedLearner,
        task: Task,
        source: Source,
        division: Division,
        heartbeat: Heartbeat,
    ) -> None:
        tolerance = spec.fault_tolerance
        update = Update(learner.optimizer, tolerance.spike_factor, learner.scaler, spec.ema)
        super().__init__(spec, learner, update, task, source, division, heartbeat, torch.empty(0))
        self._learner = learner
        self._step = ShardedStep(spec, learner, task)
        self.shard_checksum = (
            ShardChecksum([learner.weights, *learner.slots]) if tolerance.repair else None
        )
        for table in learner.embeddings.by_name.values() if tolerance.repair else ():
            table.keep_checksums()
        self.totals: tuple[int, list[float]] | None = None
        """The newest step that was completed here, and the sums that it took from all ranks."""
        self._unfinished: int | None = None
        self._statuses: list[_ShardStatus] = []

    def follow(self, group: Group, timeline: Timeline, schedule: Schedule) -> None:
        self._learner.relay.bind(group)
        super().follow(self._learner.relay.along("replicas", "shard"), timeline, schedule)

    def finish_step(self, step: int, totals: list[float]) -> bool:
        """Do the update of a step that others completed, and whose last collective broke here."""
        if step != self._unfinished:
            return False
        self._apply(step, RankSums.of(totals))
        return True

    def gradients(self, step: int) -> dict[str, Tensor]:
        """Compute a step's gradient with all ranks, each of which gets it whole."""
        learner = self._learner
        part = learner.relay.mesh.batch_part(learner.relay.rank)
        batches = list(self._load_passes(step, self.division, part))
        self._unfinished = None
        count = torch.tensor(self._step.reduce(batches, torch.ones(())).counted)
        learner.relay.group.sum(count)
        scale = (
            float(learner.scaler.factor(learner.update_state.scaling)) if learner.scaler else 1.0
        )
        own = dict(self._step.gradients)
        for name, (rows, values, _) in self._step.rows.items():
            own[name] = torch.zeros_like(learner.current[name]).index_copy_(0, rows, values)
        return {
            name: learner.gathered(name, own.get(name)) / ((count or 1) * scale)
            for name in learner.optimizer.shapes
        }

    def _advance(self, steps: range, wants_to_end: InterruptCheck) -> tuple[int, bool]:
        feed, first, length = self.feed, self._next_pass, self._length_of(steps.start)
        self._next_pass += self.division.passes
        self._unfinished = None
        batches = [
            MicroBatch(
                gather(feed.tables, feed.rows[at], self._source.fields, length), feed.keys[at]
            )
            for at in range(first, self._next_pass)
        ]
        share = self._step.reduce(batches, self.operands.injected_factor)
        self._step.prepare_update(share)
        corrupt = self.shard_checksum is not None and not self.shard_checksum.intact()
        for name, sums in self._step.rows.items():
            corrupt |= not self._learner.embeddings.by_name[name].are_intact(sums.rows)
        status = _ShardStatus(*self._step.probes, wants_to_end(), corrupt)
        self._unfinished = steps.start
        own = torch.tensor([*status, *share.flat()], dtype=torch.float64)
        gathered = self._learner.relay.group.gather(own).tolist()
        self._statuses = [_ShardStatus(*numbers[: len(status)]) for numbers in gathered]
        if ranks := [rank for rank, theirs in enumerate(self._statuses) if theirs.corrupt]:
            self._unfinished = None
            raise ShardCorruptedError(ranks)
        totals = [sum(column) for column in zip(*gathered, strict=True)]
        self._apply(steps.start, RankSums.of(totals[len(status) :]))
        return 1, any(theirs.wants_to_end for theirs in self._statuses)

    def _apply(self, step: int, total: RankSums) -> None:
        self._unfinished, self._updating = None, True
        self._step.finish(self.operands, total)
        if self.shard_checksum:
            self.shard_checksum.renew()
        self._updating = False
        if not self.operands.step_tables.verdict:
            self.totals = step, total.flat()

    def _culprit(self) -> int | None:
        for probes in (
            [n.loss_probe for n in self._statuses],
            [n.gradient_probe for n in self._statuses],
        ):
            if ranks := [rank for rank, probe in enumerate(probes) if not math.isfinite(probe)]:
                return ranks[0] if len(ranks) == 1 else None
        return None
