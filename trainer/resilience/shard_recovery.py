"""What recovery needs from a rank of a sharded model, whose state no other rank has whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.distributed.group import Group
from trainer.engine.shard_checksum import ShardChecksum
from trainer.resilience.redundancy import TensorGroup
from trainer.state import Snapshot, TrainState

Totals = tuple[int, list[float]]
"""The newest step that a rank completed, and the result of that step's last collective."""


@dataclass(frozen=True)
class ShardRecovery:
    """A sharded rank's tensor groups, and the actions that bring its own state up to date."""

    tensor_groups: list[TensorGroup]
    shard_checksum: ShardChecksum | None
    step_totals: Callable[[], Totals | None]
    finish_step: Callable[[int, list[float]], bool]
    """Does a step's update from another rank's totals, if they are all that it lacked."""
    keep_as_best: Callable[[], None]
    initialize: Callable[[Group], None]
    tables_are_intact: Callable[[bool], bool] = lambda thorough: True
    """Checks all rows of the embedding tables, or only those that have changed."""

    def catch_up(
        self, state: TrainState, ahead: Mapping[str, Any], totals: Mapping[int, list[float]]
    ) -> None:
        """Reach the progress of another rank, if that takes no collective.

        The last collective of a step or an evaluation can end on some ranks and break on others.
        What follows it is local, so those that it broke on can still do the same.
        """
        steps = range(state.progress.step + 1, ahead["step"] + 1)
        updates = [step for step in steps if step not in ahead["skipped"]]
        if len(updates) > 1 or not all(
            s in totals and self.finish_step(s, totals[s]) for s in updates
        ):
            return
        if ahead["best_step"] != state.progress.best_step:
            self.keep_as_best()
        state.restore(Snapshot(ahead["step"], state.tensors, ahead))
