"""The training state: all that a resume needs, besides the frozen tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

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
    start_step: int = 0
    """How many of the steps were those of another program's job, which this run continues."""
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

    @property
    def has_trained(self) -> bool:
        """Whether the run has taken a step of its own."""
        return self.step > self.start_step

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


Rows: TypeAlias = "Tensor | slice"
"""Some rows of a tensor, by number, or all of them."""


class RowChanges:
    """Records when each row of some tensors was last written, so that a copy can take only those.

    Whoever keeps a copy takes a `mark`, and later asks for the rows that have changed `since`.
    """

    def __init__(self, stamps: Tensor) -> None:
        """`stamps` is an int32 zero for each row."""
        self.stamps = stamps
        """For each row, the first mark that covers its last change."""
        self._mark = 0
        self._is_marked = True
        self._answer: tuple[int, Rows] | None = None

    def note(self, rows: Rows) -> None:
        if self._is_marked:
            self._mark, self._is_marked = self._mark + 1, False
        self._answer = None
        if isinstance(rows, slice):
            self.stamps.fill_(self._mark)
        else:
            self.stamps.index_fill_(0, rows.to(self.stamps.device), self._mark)

    def mark(self) -> int:
        self._is_marked = True
        return self._mark

    def since(self, mark: int) -> Rows:
        if mark == self._mark:
            return self.stamps[:0].long()
        if self._answer is None or self._answer[0] != mark:
            self._answer = mark, rows_where(self.stamps > mark)
        return self._answer[1]


def rows_where(chosen: Tensor) -> Rows:
    """The rows that a mask chooses, or all rows if it is quicker to take them."""
    if chosen.is_cpu:  # numpy is several times faster
        rows = chosen[:0].long().new_tensor(chosen.numpy().nonzero()[0])
    else:
        rows = chosen.nonzero()[:, 0]
    return rows if 3 * len(rows) < len(chosen) else slice(None)


def copy_rows(target: Tensor, source: Tensor, rows: Rows) -> None:
    if isinstance(rows, slice):
        target.copy_(source)
    else:
        target[rows.to(target.device)] = source[rows.to(source.device)].to(target.device)


@dataclass(frozen=True)
class Snapshot:
    """A state as it is stored or sent. The tensors may be the live ones: copy them to keep them."""

    step: int
    tensors: Mapping[str, Tensor]
    progress: Mapping[str, Any]
    """The fields of a `Progress`."""
    changes: Mapping[str, RowChanges] = field(default_factory=dict)
    """For those of the live tensors that change a few rows at a time."""

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start with `prefix`, without it."""
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }


class TrainState:
    """The live state. Resume, rollback and repair all go through `restore`."""

    def __init__(
        self, tensors: Mapping[str, Tensor], changes: Mapping[str, RowChanges] | None = None
    ) -> None:
        self._changes = changes or {}
        self.tensors = tensors
        """Updated in place, never replaced: the compiled step holds the same memory."""
        self.progress = Progress()

    def snapshot(self) -> Snapshot:
        """A view of the state, valid until the next step."""
        return Snapshot(self.progress.step, self.tensors, asdict(self.progress), self._changes)

    def to_save(self) -> Snapshot:
        """A `snapshot`, with any tensors that follow from it and that readers of weights need."""
        return self.snapshot()

    def take_over(self, part: Snapshot) -> None:
        """Restore the progress and the tensors that `part` has, and leave the other tensors."""
        for name, tensor in part.tensors.items():
            self.tensors[name].copy_(tensor)
        # Through `asdict` for its deep copy: the snapshot may be restored again.
        self.progress = Progress(**asdict(Progress(**part.progress)))

    def restore(self, snapshot: Snapshot) -> None:
        """Copy a snapshot into the live tensors and the progress, if it has every tensor."""
        for name, tensor in self.tensors.items():
            stored = snapshot.tensors.get(name)
            if stored is None or (stored.shape, stored.dtype) != (tensor.shape, tensor.dtype):
                raise RunError(
                    f"The state of step {snapshot.step} does not fit this run: it has no {name} "
                    f"of shape {list(tensor.shape)} and type {tensor.dtype}."
                )
        self.take_over(replace(snapshot, tensors={n: snapshot.tensors[n] for n in self.tensors}))
