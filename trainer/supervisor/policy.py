"""Deciding what to do about a fault. It knows no process and no socket."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from trainer.schema.fault_tolerance import FaultToleranceSpec

_AUTO_RECOVERIES_IN_A_ROW = 5
_SKIPS_IN_A_ROW = 10
_LESS_MEMORY = (
    "Run the command again with micro_batch_size=auto or a smaller number, recompute=true or "
    "precision=bf16, which all hold fewer activations. If the model itself is too large, use "
    "model.lora or parallel.shard. Other programs on the device count too."
)
_BAD_STEP_KINDS = {"nonfinite": "The loss or gradient is non-finite", "spike": "The loss spikes"}


@dataclass(frozen=True)
class Fault:
    """A failure in training: a dead or hung worker, a broken link, a bad step or a corruption."""

    kind: str
    step: int
    rank: int | None = None
    reason: str = ""
    stack: str = ""
    lines: list[int] | None = None
    """The examples of a bad step."""

    def __str__(self) -> str:
        where = "" if self.rank is None else f" on rank {self.rank}"
        if self.kind in _BAD_STEP_KINDS:
            return f"{_BAD_STEP_KINDS[self.kind]} at step {self.step:,}{where}."
        if self.kind == "corrupt":
            if self.rank is None:
                return f"The checksums differ at step {self.step:,}: a state is corrupt."
            return f"The state of rank {self.rank} is corrupt at step {self.step:,}."
        who = "" if self.rank is None else f"Rank {self.rank} "
        return f"{who}{self.reason.rstrip('.')} (step {self.step:,})."

    def fields(self) -> dict[str, Any]:
        """Return the fields of its `fault` event."""
        details = {"reason": self.reason, "stack": self.stack, "lines": self.lines}
        return {"kind": self.kind, "rank": self.rank, "step": self.step} | {
            name: value for name, value in details.items() if value
        }


class Action(Enum):
    """What follows a fault."""

    REGROUP = "regroup"
    SKIP = "skip"
    SAVE_AND_FAIL = "save and fail"
    FAIL = "fail"
    """Without a save: the state that led to a bad step may be the cause, and must push no good
    checkpoint out."""


@dataclass(frozen=True)
class Decision:
    """An action, and the message that explains it to the user."""

    action: Action
    explanation: str = ""


class FaultPolicy:
    """Applies the limits of `fault_tolerance` to a run's faults."""

    def __init__(self, spec: FaultToleranceSpec) -> None:
        self.skip: list[int] = []
        self._spec = spec
        self._bad_steps: set[int] = set()
        self._recoveries = 0
        self._streak: list[Fault] = []
        self.first_fault: Fault | None = None
        self._furthest = {"step": 0, "checkpoint": 0}
        self._last_generation: int | None = None

    def note_progress(self, kind: str, step: int) -> None:
        """Record a `step` or a `checkpoint`. One further than any before ends a crash loop."""
        if step > self._furthest[kind]:
            self._furthest[kind] = step
            self._streak.clear()

    def decide(self, fault: Fault, generation: int | None) -> Decision:
        """Decide how to go on. Faults that strike one group together count as one recovery."""
        if fault.kind in _BAD_STEP_KINDS:
            if fault.step in self._bad_steps or not self._spec.rollback:
                return self._decide_on_bad_batch(fault)
            self._bad_steps.add(fault.step)
        self.first_fault = self.first_fault or fault
        if fault.kind == "out_of_memory":  # the same step would need the same again
            return Decision(Action.SAVE_AND_FAIL, f"{fault}\n{_LESS_MEMORY}")
        if generation is None or generation != self._last_generation:
            self._last_generation = generation or self._last_generation
            self._recoveries += 1
            self._streak.append(fault)
        limit = self._spec.max_recoveries
        if limit == "auto" and len(self._streak) > _AUTO_RECOVERIES_IN_A_ROW:
            first, count = self._streak[0], f"{_AUTO_RECOVERIES_IN_A_ROW} that got no further"
        elif limit != "auto" and self._recoveries > limit:
            first, count = self.first_fault, str(limit)
        else:
            return Decision(Action.REGROUP)
        explanation = "\n".join(
            [
                f"{first} That was the first fault.",
                *([first.stack.rstrip()] if first.stack else []),
                *([f"The last: {fault}"] if fault is not first else []),
                f"fault_tolerance.max_recoveries ends the run after {count}.",
            ]
        )
        bad_step = fault.kind in _BAD_STEP_KINDS
        return Decision(Action.FAIL if bad_step else Action.SAVE_AND_FAIL, explanation)

    def _decide_on_bad_batch(self, fault: Fault) -> Decision:
        again = " It failed again when replayed." if self._spec.rollback else ""
        found = f"{fault}{again} {fault.reason}"
        if not self._spec.skip_bad_batches:
            return Decision(
                Action.FAIL,
                f"{found}\nThat step made no update, and every checkpoint is from before it. Lower "
                "optimizer.lr, set optimizer.clip_norm, mend the data, or set "
                "fault_tolerance.skip_bad_batches=true.",
            )
        if all(fault.step - back in self.skip for back in range(1, _SKIPS_IN_A_ROW + 1)):
            return Decision(
                Action.FAIL,
                f"{found}\nThe {_SKIPS_IN_A_ROW} batches before it were skipped too, so the data "
                "is not the cause. Lower optimizer.lr, or set optimizer.clip_norm.",
            )
        self.skip.append(fault.step)
        return Decision(Action.SKIP, f"Skipping the batch of step {fault.step:,}. {fault.reason}")
