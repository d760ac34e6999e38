"""The dataset sink: many steps for one round trip to the host.

A sink calls the same step over and over, which is why its size changes no bit.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.data.dataset import Split
from trainer.engine.compile import compile_step
from trainer.engine.exchange import AnyOrder, Exchange, FixedOrder, InPair, Note, fingerprint
from trainer.engine.feed import Feed
from trainer.engine.kernels.native import Program
from trainer.engine.order import Division, batch_of, plan_passes
from trainer.engine.step import Batch, Operands, Step
from trainer.engine.timeline import Timeline
from trainer.engine.update import Verdict
from trainer.errors import RunError
from trainer.optim.schedules import Schedule
from trainer.runtime.device import seed_generator
from trainer.runtime.group import Group
from trainer.runtime.pulse import Pulse
from trainer.spec.run import RunSpec

Call = Callable[[], object]
Part = Callable[..., None]

_SECONDS_WITHOUT_PYTHON = 0.005
"""How late a stop or a timed save may be noticed."""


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
class Trip:
    """What one sink did. Its completed steps count, even if an error ended it."""

    losses: list[list[float]] = field(default_factory=list)
    """A sum and a count for each completed step."""
    norms: list[float | None] = field(default_factory=list)
    """Each completed step's gradient norm, before clipping. None if it overflowed."""
    scaling: list[dict[str, float]] = field(default_factory=list)
    """With a loss scale, what the log says of it after each completed step."""
    interrupted: bool = False
    error: Exception | None = None
    data_seconds: float = 0.0


class Sink:
    def __init__(
        self, spec: RunSpec, step: Step, split: Split, division: Division, ranks: int, pulse: Pulse
    ) -> None:
        self._seed = spec.seed
        self._split = split
        self._step = step
        self._pulse = pulse
        learner, device = step.learner, step.learner.device
        batch_size, fixed = min(spec.batch_size, len(split)), spec.parallel.reproducible
        self.division, passes, size = division, division.passes, step.bucket_size
        self._exchange: Exchange
        if fixed:
            self._exchange = FixedOrder(size, passes, -(-batch_size // division.micro), device)
        elif ranks == 2 and spec.parallel.nodes == 1 and device.type == "cpu":
            self._exchange = InPair(size, passes, pulse)
        else:
            self._exchange = AnyOrder(size, passes, ranks, device)
        self._compares = ranks > 1 and spec.fault_tolerance.repair
        self._notes: list[Note] = []
        self._fusable = ranks == passes == 1 and not fixed
        self._repeats = self._fusable and len(split.buckets) == 1
        self.feed = feed = Feed(split, self.division, spec.sink, device)
        self.operands = Operands(
            state=learner.carried,
            constants=learner.constants,
            ledger=step.update.new_ledger(feed.capacity, device),
            inputs=feed.inputs,
            targets=feed.targets,
            rows=feed.rows,
            keys=feed.keys,
            pass_cursor=torch.zeros(1, dtype=torch.int64, device=device),
            injected_factor=torch.ones((), device=device),
            bucket=self._exchange.bucket,
        )
        # On the CPU a bad step can be seen for free; on a GPU that would stall the queue.
        self._peek = self.operands.ledger.verdict.numpy() if device.type == "cpu" else np.zeros(())
        self._updating = False
        self._next_pass = 0
        self._passes: dict[int | None, Call] = {}
        self.run_eagerly()

    def run_eagerly(self) -> None:
        self.compiled = False
        step = self._step
        # In halves even on its own, so that an error in the model is known to have torn nothing.
        halves = (step.hold, step.apply_held) if self._fusable else (step.contribute, step.apply)
        self._bind(partial, *halves)
        self._passes = {n: partial(self._seeded, call) for n, call in self._passes.items()}

    def compile(self) -> None:
        """One graph for the whole step, or two if contributions must be added up in between."""
        step = self._step
        parts = (step.whole, None) if self._fusable else (step.contribute, step.apply)
        self._bind(compile_step, *parts)
        self.compiled = True

    def _bind(
        self, bind: Callable[[Part, Operands], Call], first: Part, second: Part | None
    ) -> None:
        passes = {n: bind(partial(first, length=n), self.operands) for n in self._split.buckets}
        apply = bind(second, self.operands) if second else None
        self._passes, self._apply = passes, apply

    def _seeded(self, run_pass: Call) -> None:
        """For a model with random operations of its own, which is never compiled."""
        seed_generator(self._step.learner.device, self.feed.seeds[self._next_pass])
        self._next_pass += 1
        run_pass()

    def follow(self, group: Group, timeline: Timeline, schedule: Schedule) -> None:
        self._group = group
        self._timeline = timeline
        self._schedule = schedule
        planner = partial(plan_passes, self._seed, timeline, self.division, group.rank)
        self.feed.follow(planner, timeline.last_step)

    def run(self, steps: range, skipped: int, wish: Callable[[], bool]) -> Trip:
        """Run `steps`, or the first of them: fewer if any rank's `wish` turns true, or one fails.

        `skipped` is the number of earlier steps whose batch was passed over.
        """
        started = time.perf_counter()
        block = self.feed.load(steps.start)
        trip = Trip(data_seconds=time.perf_counter() - started)
        steps = range(steps.start, min(steps.stop, block.stop))
        self._aim(steps, block, skipped)

        done = 0
        advance = self._step_in_halves if self._apply else self._whole_step
        try:
            passes = self._passes_for(steps)
            while done < len(steps) and not (trip.interrupted or self._peek):
                run_pass = passes[done]
                if self._repeats and isinstance(run_pass, Program):
                    done += self._repeat_natively(run_pass, len(steps) - done)
                    trip.interrupted = wish()
                else:
                    trip.interrupted = advance(run_pass, wish)
                    done += 1
                self._pulse.ticks += 1
        except Exception as error:
            if self._updating:
                raise TornStateError(str(error)) from error
            trip.error = error

        update = self._step.update
        trip.losses, trip.norms, trip.scaling, verdict = update.outcome(self.operands.ledger, done)
        if verdict is Verdict.OVERFLOWING and update.scaler:
            trip.error = RunError(update.scaler.explain_exhaustion(steps[len(trip.losses)]))
        elif verdict:
            trip.error = BadStepError(steps[len(trip.losses)], verdict, self._culprit())
        return trip

    def gradients(self, step: int) -> dict[str, Tensor]:
        """The mean loss's gradient for the batch of `step`, at the present weights, unclipped.

        This rank takes the whole batch, eagerly. It needs no other rank and changes no state.
        """
        learner, split, timeline = self._step.learner, self._split, self._timeline
        alone = Division(timeline.batch_size, self.division.micro)
        length = split.bucket_of(batch_of(self._seed, timeline, step))
        passes = plan_passes(self._seed, timeline, alone, 0, range(step, step + 1))
        total, count = torch.zeros_like(learner.weights), 0.0
        with torch.random.fork_rng([learner.device] if learner.device.type == "cuda" else []):
            for rows, keys in zip(*passes, strict=True):
                seed_generator(learner.device, int(keys[0]))
                arrays = split.inputs[rows][:, :length], split.targets[rows], keys
                batch = Batch(*(torch.tensor(array, device=learner.device) for array in arrays))
                part = self._step.trial(batch)
                total += part.gradient
                count += float(part.weight)
                self._pulse.ticks += 1
        return learner.by_name(total / count)

    def _aim(self, steps: range, block: range, skipped: int) -> None:
        on = self.operands
        self._step.update.aim(on.state, on.ledger, steps, skipped, self._schedule)
        self._next_pass = (steps.start - block.start) * self.division.passes
        on.pass_cursor.fill_(self._next_pass)

    def _passes_for(self, steps: range) -> list[Call]:
        """Padding is cut by the longest example of the whole batch, so alike on every rank."""
        if len(self._passes) == 1:
            return [*self._passes.values()] * len(steps)
        batches = (batch_of(self._seed, self._timeline, step) for step in steps)
        return [self._passes[self._split.bucket_of(batch)] for batch in batches]

    def _whole_step(self, run_pass: Call, wish: Callable[[], bool]) -> bool:
        self._updating = True
        run_pass()
        self._updating = False
        return wish()

    def _repeat_natively(self, program: Program, most: int) -> int:
        self._updating = True
        done = program.repeat(most, _SECONDS_WITHOUT_PYTHON)
        self._updating = False
        return done

    def _step_in_halves(self, run_pass: Call, wish: Callable[[], bool]) -> bool:
        assert self._apply is not None
        own = fingerprint(self.operands.weights) if self._compares else 0
        self._notes = self._exchange.total(run_pass, self._group, wish(), own)
        # Caught now, a corrupt rank cannot leave its gradient in the others and then die unseen.
        if any(note.fingerprint != own for note in self._notes):
            raise ReplicasDifferError([int(note.fingerprint) for note in self._notes])
        self._updating = True
        self._apply()
        self._updating = False
        return any(note.wish for note in self._notes)

    def _culprit(self) -> int | None:
        if self._group.size == 1:
            return 0
        ranks = [rank for rank, note in enumerate(self._notes) if not math.isfinite(note.probe)]
        return ranks[0] if len(ranks) == 1 else None
