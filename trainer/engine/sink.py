"""The sink: a run of steps with one round trip to the host, after MindSpore's dataset sink.

A sink calls the same step over and over, which is why its size changes no bit.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.batch import MicroBatch, load_pass
from trainer.engine.feed import Feed
from trainer.engine.learner import Learner
from trainer.engine.order import Division, batch_of, plan_passes
from trainer.engine.step import Operands
from trainer.engine.timeline import Timeline
from trainer.engine.update import Update, Verdict
from trainer.errors import RunError
from trainer.optim.schedules import Schedule
from trainer.process.heartbeat import Heartbeat
from trainer.schema.run import RunSpec
from trainer.tasks.base import Task

InterruptCheck = Callable[[], bool]
"""Whether this rank wants the sink to end."""


class BadStepError(Exception):
    """A step's loss or gradient was unusable. It made no update on any rank."""

    def __init__(self, step: int, verdict: Verdict, rank: int | None) -> None:
        super().__init__(step, verdict, rank)
        self.step = step
        self.verdict = verdict
        self.rank = rank
        """The rank whose own gradient was at fault, if it was just one."""


class ReplicasDifferError(Exception):
    """The ranks began a step from different weights. It made no update on any of them."""

    def __init__(self, fingerprints: list[int]) -> None:
        super().__init__(fingerprints)
        self.fingerprints = fingerprints


class TornStateError(Exception):
    """An error struck in mid-update, so this rank's state belongs to no step."""


@dataclass
class SinkResult:
    """What one sink did. Its completed steps count, even if an error ended it."""

    losses: list[list[float]] = field(default_factory=list)
    """For each completed step: the loss's sum, its count, and the sum of each logged term."""
    norms: list[float | None] = field(default_factory=list)
    """Each completed step's gradient norm, before clipping. None if it overflowed."""
    scaling: list[dict[str, float]] = field(default_factory=list)
    """With a loss scale, what the log says of it after each completed step."""
    interrupted: bool = False
    error: Exception | None = None
    data_seconds: float = 0.0

    @property
    def empty_steps(self) -> int:
        """How many of the completed steps had nothing to learn from."""
        return sum(step[1] == 0 for step in self.losses)


class Sink(ABC):
    """Feeds a run of steps and reads back their results. A subclass takes the steps."""

    def __init__(
        self,
        spec: RunSpec,
        learner: Learner,
        update: Update,
        task: Task,
        source: Source,
        division: Division,
        heartbeat: Heartbeat,
        bucket: Tensor,
    ) -> None:
        self.division = division
        self._seed = spec.seed
        self._update = update
        self._source = source
        self._heartbeat = heartbeat
        device = learner.device
        self.feed = feed = Feed(source, division, spec.sink, device)
        self.operands = Operands(
            state=learner.update_state,
            constants=learner.constants,
            step_tables=update.new_step_tables(feed.capacity, device, len(task.logged_terms)),
            tables=feed.tables,
            rows=feed.rows,
            keys=feed.keys,
            pass_cursor=torch.zeros(1, dtype=torch.int64, device=device),
            injected_factor=torch.ones((), device=device),
            bucket=bucket,
        )
        # On the CPU a bad step can be seen for free; on a GPU that would stall the queue.
        verdict = self.operands.step_tables.verdict
        self._verdict = verdict.numpy() if verdict.is_cpu else np.zeros(())
        self._updating = False
        self._next_pass = 0

    def follow(self, group: Group, timeline: Timeline, schedule: Schedule) -> None:
        """Take the next steps with these ranks, which divide each batch among them."""
        self._group = group
        self._timeline = timeline
        self._schedule = schedule
        planner = partial(plan_passes, self._seed, timeline, self.division, group.rank)
        self.feed.follow(planner, timeline.last_step)

    def run(self, steps: range, skipped: int, wants_to_end: InterruptCheck) -> SinkResult:
        """Run `steps`, or the first of them: fewer if any rank wants to end, or a step fails.

        `skipped` is the number of earlier steps whose batch was skipped as bad, or was empty.
        """
        started = time.perf_counter()
        block = self.feed.load(steps.start)
        result = SinkResult(data_seconds=time.perf_counter() - started)
        steps = range(steps.start, min(steps.stop, block.stop))
        on, update, done = self.operands, self._update, 0
        update.prepare(on.state, on.step_tables, steps, skipped, self._schedule)
        self._next_pass = (steps.start - block.start) * self.division.passes
        on.pass_cursor.fill_(self._next_pass)
        try:
            while done < len(steps) and not (result.interrupted or self._verdict):
                taken, result.interrupted = self._advance(steps[done:], wants_to_end)
                done += taken
                self._heartbeat.ticks += 1
        except Exception as error:
            if self._updating:
                raise TornStateError(str(error)) from error
            result.error = error
        result.losses, result.norms, result.scaling, verdict = update.outcome(on.step_tables, done)
        if verdict is Verdict.OVERFLOWING and update.scaler:
            result.error = RunError(update.scaler.explain_exhaustion(steps[len(result.losses)]))
        elif verdict:
            result.error = BadStepError(steps[len(result.losses)], verdict, self._culprit())
        return result

    @abstractmethod
    def gradients(self, step: int) -> dict[str, Tensor]:
        """Compute the unclipped gradient of the mean loss of a step's batch, changing no state."""

    @abstractmethod
    def _advance(self, steps: range, wants_to_end: InterruptCheck) -> tuple[int, bool]:
        """Take one or more of the steps. Returns how many, and whether any rank wants to end."""

    @abstractmethod
    def _culprit(self) -> int | None:
        """The rank whose own contribution made the last step bad, if it was just one."""

    def _length_of(self, step: int) -> int | None:
        """The length that a step's batch is cut to. It goes by the whole batch, so ranks agree."""
        if len(buckets := self._source.buckets) == 1:
            return buckets[0]
        return self._source.bucket_of(batch_of(self._seed, self._timeline, step))

    def _load_passes(self, step: int, division: Division, rank: int) -> Iterator[MicroBatch]:
        """Read one rank's passes of a step, apart from the feed."""
        passes = plan_passes(self._seed, self._timeline, division, rank, range(step, step + 1))
        length, device = self._length_of(step), self.operands.keys.device
        for rows, keys in zip(*passes, strict=True):
            yield load_pass(self._source, rows, keys, length, device)
