"""The sink under a layout."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.data.dataset import Split
from trainer.engine.order import Division, batch_of, plan_passes
from trainer.engine.seal import Seal, SealBrokenError
from trainer.engine.sink import Call, Sink
from trainer.engine.step import Batch
from trainer.engine.timeline import Timeline
from trainer.optim.schedules import Schedule
from trainer.parallel.learner import SplitLearner
from trainer.parallel.step import Share, SplitStep
from trainer.runtime.group import Group
from trainer.runtime.pulse import Pulse
from trainer.spec.run import RunSpec
from trainer.tasks.base import Task


class _Note(NamedTuple):
    """What a rank tells all others in a step's last collective."""

    loss: float
    counted: float
    squares: float
    loss_probe: float
    gradient_probe: float
    wish: float
    corrupt: float


class SplitSink(Sink):
    def __init__(
        self,
        spec: RunSpec,
        learner: SplitLearner,
        task: Task,
        split: Split,
        division: Division,
        pulse: Pulse,
    ) -> None:
        self._learner = learner
        self._split_of_step = step = SplitStep(spec, learner, task)
        super().__init__(spec, step, split, division, learner.relay.mesh.batch_parts, pulse)
        repairs = spec.fault_tolerance.repair
        self.seal = Seal([learner.weights, *learner.slots]) if repairs else None
        self.totals: tuple[int, list[float]] | None = None
        """The newest step that was completed here, and the sums that it took from all ranks."""
        self._next_step = 0
        self._unfinished: int | None = None
        self._heard: list[_Note] = []

    def run_eagerly(self) -> None:
        self.compiled = False
        self._passes = {length: partial(self._reduce, length) for length in self._split.buckets}
        self._apply = lambda: None  # a step is never whole: see `_step_in_halves`

    def follow(self, group: Group, timeline: Timeline, schedule: Schedule) -> None:
        self._learner.relay.bind(group)
        super().follow(self._learner.relay.along("replicas", "shard"), timeline, schedule)

    def finish_step(self, step: int, totals: list[float]) -> bool:
        """Do the update of a step that others completed, and whose last collective broke here."""
        if step != self._unfinished:
            return False
        self._update(Share(*totals))
        return True

    def gradients(self, step: int) -> dict[str, Tensor]:
        """Collective, and every rank gets them whole."""
        learner, split, timeline = self._learner, self._split, self._timeline
        length = split.bucket_of(batch_of(self._seed, timeline, step))
        part = learner.relay.mesh.batch_part(learner.relay.rank)
        passes = plan_passes(self._seed, timeline, self.division, part, range(step, step + 1))
        arrays = [
            (split.inputs[rows][:, :length], split.targets[rows], keys)
            for rows, keys in zip(*passes, strict=True)
        ]
        batches = [Batch(*(torch.tensor(a, device=learner.device) for a in own)) for own in arrays]
        self._unfinished = None
        count = torch.tensor(self._split_of_step.reduce(batches, torch.ones(())).counted)
        learner.relay.group.sum(count)
        scale = float(learner.scaler.factor(learner.carried.scaling)) if learner.scaler else 1.0
        return {
            name: learner.gathered(name, self._split_of_step.gradients.get(name)) / (count * scale)
            for name in learner.optimizer.shapes
        }

    def _aim(self, steps: range, block: range, skipped: int) -> None:
        super()._aim(steps, block, skipped)
        self._next_step, self._unfinished = steps.start, None

    def _reduce(self, length: int | None) -> None:
        feed, first = self.feed, self._next_pass
        self._next_pass += self.division.passes
        batches = [
            Batch(
                feed.inputs[feed.rows[at]][:, :length], feed.targets[feed.rows[at]], feed.keys[at]
            )
            for at in range(first, self._next_pass)
        ]
        self._share = self._split_of_step.reduce(batches, self.operands.injected_factor)

    def _step_in_halves(self, run_pass: Call, wish: Callable[[], bool]) -> bool:
        run_pass()
        corrupt = self.seal is not None and not self.seal.intact()
        note = _Note(*self._share, *self._split_of_step.probes, wish(), corrupt)
        self._unfinished = self._next_step
        notes = self._learner.relay.group.gather(torch.tensor(note, dtype=torch.float64))
        self._heard = [_Note(*numbers) for numbers in notes.tolist()]
        if ranks := [rank for rank, note in enumerate(self._heard) if note.corrupt]:
            self._unfinished = None
            raise SealBrokenError(ranks)
        self._update(Share(*(sum(note[at] for note in self._heard) for at in range(3))))
        return any(note.wish for note in self._heard)

    def _update(self, total: Share) -> None:
        self._unfinished, self._updating = None, True
        self._split_of_step.finish(self.operands, total)
        if self.seal:
            self.seal.renew()
        self._updating = False
        if not self.operands.ledger.verdict:
            self.totals = self._next_step, list(total)
        self._next_step += 1

    def _culprit(self) -> int | None:
        for probes in (
            [n.loss_probe for n in self._heard],
            [n.gradient_probe for n in self._heard],
        ):
            if ranks := [rank for rank, probe in enumerate(probes) if not math.isfinite(probe)]:
                return ranks[0] if len(ranks) == 1 else None
        return None
