"""The update of a rank's slices, a piece at a time.

Run eagerly, an update makes about seven temporaries of the size of what it is given. For a whole
slice, that would be more than the weights, the gradient and the optimizer's slots together.
"""

from collections.abc import Mapping

from torch import Tensor

from trainer.engine.learner import Learner
from trainer.engine.update import Applied, Contribution, StepTables, Update, UpdateState
from trainer.optim.optimizer import RuleOptimizer
from trainer.schema.run import RunSpec

PIECE = 2**21
"""Weights."""


class PiecewiseUpdate:
    """Applies an `Update` to at most `PIECE` weights at a time."""

    def __init__(self, spec: RunSpec, learner: Learner) -> None:
        assert isinstance(learner.optimizer, RuleOptimizer)
        self._updates: list[tuple[slice, Update]] = []
        self._slots: dict[int, list[Tensor]] = {}
        for start in range(0, max(len(learner.weights), 1), PIECE):
            piece = slice(start, start + PIECE)
            optimizer = learner.optimizer.piece(piece)
            self._slots[start] = learner.optimizer.slots_within(learner.slots, piece)
            spike_factor = spec.fault_tolerance.spike_factor
            self._updates.append((piece, Update(optimizer, spike_factor, learner.scaler, spec.ema)))

    def apply(
        self, state: UpdateState, step_tables: StepTables, total: Contribution, squares: Tensor
    ) -> Applied:
        """Do as `Update.apply`. All pieces must see the same scalars, so the last moves them."""
        *early, (piece, update) = self._updates
        for its_piece, its_update in early:
            its_update.apply(
                self._cut(_with_copied_scalars(state), its_piece),
                StepTables(*(tensor.clone() for tensor in step_tables)),
                total._replace(gradient=total.gradient[its_piece], buffer_changes=[]),
                squares,
            )
        last = total._replace(gradient=total.gradient[piece])
        return update.apply(self._cut(state, piece), step_tables, last, squares)

    def _cut(self, state: UpdateState, piece: slice) -> UpdateState:
        return state._replace(
            weights=state.weights[piece],
            slots=self._slots[piece.start],
            average={name: t[piece] if t.ndim else t for name, t in state.average.items()},
        )


def _with_copied_scalars(state: UpdateState) -> UpdateState:
    def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: t if t.ndim else t.clone() for name, t in tensors.items()}

    return state._replace(
        buffers={},
        typical_loss=state.typical_loss.clone(),
        scaling=copied(state.scaling),
        average=copied(state.average),
        average_buffers={},
    )
