"""The training state: all that a resume needs, besides the frozen tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from trainer.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "model/"
"""Prefix of the model's tensors; their plain names follow."""
BEST = "best/"
"""Prefix of the model's tensors as they were at the best evaluation so far."""
AVERAGE = "average/"
"""Prefix of the moving average of the model's tensors, in a run that keeps one."""
OPTIMIZER = "optimizer/"
"""Prefix of the optimizer's tensors: `optimizer/SLOT/NAME`."""


@dataclass
class Progress:
    """The part of the state that is not tensors. It is strict JSON."""

    step: int = 0
    """Steps completed."""
    position: int = 0
    """Examples consumed, over all workers and epochs. Data order and dropout follow from it."""
    settled: bool = True
    """Whether the evaluation, decisions and log row of `step` are done."""
    skipped: list[int] = field(default_factory=list)
    """Steps whose batch was skipped as bad, and which made no update."""
    empty_steps: int = 0
    """How many steps had no target or weight to learn from, and so made no update."""
    loss_sum: float = 0.0
    loss_count: float = 0.0
    """Training loss since `log_every` last fell due."""
    term_sums: dict[str, float | None] = field(default_factory=dict)
    """Likewise, the sum of each term that the task logs beside its loss. None if not finite."""
    recent_loss: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """Its sum and count since callbacks last decided, whatever `log_every` is."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The latest evaluation."""
    metrics_step: int | None = None
    first_metrics: dict[str, Any] = field(default_factory=dict)
    """A fine-tune's evaluation before its first step."""
    best_step: int | None = None
    """The step of the `best/` tensors. None before the first evaluation: they mean nothing yet."""
    best_metrics: dict[str, Any] = field(default_factory=dict)
    objectives: dict[str, str] = field(default_factory=dict)
    """The definitions that `best_metrics` and each callback's best value were measured by."""
    stop_reason: str | None = None
    """Why a callback ended the run at `step`."""
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each stateful callback's state, by its name."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """All that shapes the bits, as it was when the latest steps were taken."""
    inexact: list[str] = field(default_factory=list)
    """Why the state is not the one that an undisturbed run of the present config would have."""

    def add_recent(self, losses: Sequence[Sequence[float]]) -> None:
        """Add to `recent_loss` step by step, so that the sum does not depend on the sinks."""
        total, count = self.recent_loss
        for step in losses:
            total += step[0]
            count += step[1]
        self.recent_loss = [total, count]


@dataclass(frozen=True)
class Lap:
    """What one sink did, for those who watch. It is no part of the state."""

    step: int
    epoch: int
    steps: int
    loss: float | None
    seconds: float
    data_seconds: float
    wait_seconds: float = 0.0
    """Blocked on other ranks. Like `data_seconds`, it is a part of `seconds`."""


@dataclass(frozen=True)
class Snapshot:
    """A state as it is stored or sent. The tensors may be the live ones: copy them to keep them."""

    step: int
    tensors: Mapping[str, Tensor]
    progress: Mapping[str, Any]
    """The fields of a `Progress`."""

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start with `prefix`, without it."""
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }


class TrainState:
    """The live state. Resume, rollback and repair all go through `restore`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        """Updated in place, never replaced: the compiled step holds the same memory."""
        self.progress = Progress()

    def snapshot(self) -> Snapshot:
        """A view of the state, valid until the next step."""
        return Snapshot(self.progress.step, self.tensors, asdict(self.progress))

    def restore(self, snapshot: Snapshot) -> None:
        """Copy a snapshot into the live tensors and the progress, if it has every tensor."""
        for name, tensor in self.tensors.items():
            stored = snapshot.tensors.get(name)
            if stored is None or (stored.shape, stored.dtype) != (tensor.shape, tensor.dtype):
                raise RunError(
                    f"The state of step {snapshot.step} does not fit this run: it has no {name} "
                    f"of shape {list(tensor.shape)} and type {tensor.dtype}."
                )
        for name, tensor in self.tensors.items():
            tensor.copy_(snapshot.tensors[name])
        # Through `asdict` for its deep copy: the snapshot may be restored again.
        self.progress = Progress(**asdict(Progress(**snapshot.progress)))
