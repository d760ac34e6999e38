"""The sink of a worker that holds the whole model."""

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.batch import MicroBatch, gather
from trainer.engine.compile import compile_step
from trainer.engine.evaluate import seeded
from trainer.engine.exchange import (
    AllReduceExchange,
    Exchange,
    OrderedExchange,
    RankStatus,
    SharedMemoryExchange,
    fingerprint,
)
from trainer.engine.kernels.native import Program
from trainer.engine.lookups import RowGradients, joined
from trainer.engine.order import Division
from trainer.engine.sink import InterruptCheck, ReplicasDifferError, Sink
from trainer.engine.step import Operands, Step
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.device import seed_generator
from trainer.schema.run import RunSpec

Call = Callable[[], object]
Part = Callable[..., Any]

_SECONDS_WITHOUT_PYTHON = 0.005
"""How late a stop or a timed save may be noticed."""


class ReplicatedSink(Sink):
    """Runs a step eagerly or compiled, and adds its contributions up over passes and ranks."""

    def __init__(
        self,
        spec: RunSpec,
        step: Step,
        source: Source,
        division: Division,
        ranks: int,
        heartbeat: Heartbeat,
        replays: bool = False,
    ) -> None:
        """With `replays`, the model and the task do the same in every pass of one length."""
        learner, device = step.learner, step.learner.device
        batch_size, fixed = min(spec.batch_size, len(source)), spec.parallel.reproducible
        passes, size = division.passes, step.bucket_size
        self._exchange: Exchange
        if fixed:
            self._exchange = OrderedExchange(size, passes, -(-batch_size // division.micro), device)
        elif ranks == 2 and spec.parallel.nodes == 1 and device.type == "cpu":
            self._exchange = SharedMemoryExchange(size, passes, heartbeat)
        else:
            self._exchange = AllReduceExchange(size, passes, ranks, device)
        bucket = self._exchange.bucket
        super().__init__(spec, learner, step.update, step.task, source, division, heartbeat, bucket)
        self._step = step
        self._has_peers = ranks > 1
        self._compares = ranks > 1 and spec.fault_tolerance.repair
        self._statuses: list[RankStatus] = []
        self._fixed_order = fixed
        self._fusable = ranks == passes == 1 and not fixed
        self._repeats = self._fusable and len(source.buckets) == 1
        self._replays = replays and self._fusable and device.type == "cpu" and not step.is_large
        self._passes: dict[int | None, Call] = {}
        self.run_eagerly()

    def run_eagerly(self) -> None:
        """Take the next steps without compiling."""
        self.compiled = False
        self._bind(partial, *self._eager_halves())
        self._passes = {n: partial(self._seeded, call) for n, call in self._passes.items()}
        if self._replays:
            self.operands.pass_cursor.zero_()
            # All or none, as only `_seeded` counts the passes.
            with contextlib.suppress(NotImplementedError):
                record = partial(self._step.replaying_hold, self.operands)
                self._passes = {length: record(length) for length in self._passes}

    def compile(self) -> None:
        """Make one graph of the whole step, or two if contributions must be added up in between."""
        step = self._step
        parts = (step.whole, None) if self._fusable else (step.contribute, step.apply)
        self._bind(compile_step, *parts)
        self.compiled, self._exchange.accumulates = True, False

    def gradients(self, step: int) -> dict[str, Tensor]:
        """Compute a step's gradient eagerly, from the whole batch and with no other rank."""
        learner = self._step.learner
        alone = Division(self._timeline.batch_size, self.division.micro)
        total, count = torch.zeros_like(learner.weights), 0.0
        rows: list[RowGradients] = []
        self._begin_step(Group(), self._load_passes(step, alone, 0) if alone.passes > 1 else ())
        for batch in self._load_passes(step, alone, rank=0):
            with seeded(learner.device, int(batch.keys[0])):
                part = self._step.trial(batch)
            total += part.gradient
            rows.append(part.rows)
            count += float(part.counted)
            self._heartbeat.ticks += 1
        return learner.by_name(total / (count or 1)) | {
            name: joined([each[name] for each in rows]).dense(table.weights).div_(count or 1)
            for name, table in learner.embeddings.by_name.items()
        }

    def _eager_halves(self) -> tuple[Part, Part]:
        """Choose a step's halves. With two, an error in the model is known to have torn nothing."""
        step = self._step
        self._exchange.accumulates = step.is_large and not self._fixed_order
        if self._exchange.accumulates:
            return partial(step.accumulate, probes=self._has_peers), step.apply
        return (step.hold, step.apply_held) if self._fusable else (step.contribute, step.apply)

    def _bind(
        self, bind: Callable[[Part, Operands], Call], first: Part, second: Part | None
    ) -> None:
        passes = {n: bind(partial(first, length=n), self.operands) for n in self._source.buckets}
        apply = bind(second, self.operands) if second else None
        self._passes, self._apply = passes, apply

    def _seeded(self, run_pass: Call) -> None:
        """Seed torch's generator first, for a model with random operations of its own."""
        seed_generator(self._step.learner.device, self.feed.seeds[self._next_pass])
        self._next_pass += 1
        run_pass()

    def _advance(self, steps: range, wants_to_end: InterruptCheck) -> tuple[int, bool]:
        run_pass = self._passes[length := self._length_of(steps.start)]
        if self._step.whole_batch:
            # In a fixed order, bits must not depend on whether a rank has one pass or several.
            ahead = self.division.passes > 1 or self._fixed_order
            self._begin_step(self._group, self._next_passes(length) if ahead else ())
        if self._apply:
            return 1, self._step_in_halves(run_pass, self._apply, wants_to_end)
        self._updating, done = True, 1
        if self._repeats and isinstance(run_pass, Program):
            done = run_pass.repeat(len(steps), _SECONDS_WITHOUT_PYTHON)
        else:
            run_pass()
        self._updating = False
        return done, wants_to_end()

    def _begin_step(self, group: Group, ahead: Iterable[MicroBatch]) -> None:
        """For a task that compares examples, run these passes ahead for their outputs."""
        if (whole_batch := self._step.whole_batch) is None:
            return
        passes = []
        for batch in ahead:
            with seeded(self._step.learner.device, int(batch.keys[0])):
                passes.append((self._step.outputs(batch), batch))
            self._heartbeat.ticks += 1
        whole_batch.begin(group, passes)

    def _next_passes(self, length: int | None) -> Iterable[MicroBatch]:
        """This rank's passes of the next step."""
        on, fields = self.operands, self._source.fields
        for at in range(self._next_pass, self._next_pass + self.division.passes):
            yield MicroBatch(gather(on.tables, on.rows[at], fields, length), on.keys[at])

    def _step_in_halves(self, run_pass: Call, apply: Call, wants_to_end: InterruptCheck) -> bool:
        """Add up the gradient, then update. Returns whether any rank wants to end."""
        group = self._group
        self._statuses = self._exchange.total(run_pass, group, wants_to_end(), self._after_passes)
        own = self._statuses[group.rank].fingerprint
        # Caught now, a corrupt rank cannot leave its gradient in the others and then die unseen.
        if any(status.fingerprint != own for status in self._statuses):
            raise ReplicasDifferError([int(status.fingerprint) for status in self._statuses])
        self._updating = True
        apply()
        self._updating = False
        return any(status.wants_to_end for status in self._statuses)

    def _after_passes(self) -> int:
        """Finish this rank's part of a step, and return the fingerprint of what it has read."""
        return fingerprint(self.operands.weights) if self._compares else 0

    def _culprit(self) -> int | None:
        if self._group.size == 1:
            return 0
        ranks = [
            rank for rank, status in enumerate(self._statuses) if not math.isfinite(status.probe)
        ]
        return ranks[0] if len(ranks) == 1 else None
