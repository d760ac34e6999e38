"""The eager update of many weights, a piece at a time.

Run eagerly, an update makes about seven temporaries of the size of what it is given. For a whole
model, that would be more than the weights, the gradient and the optimizer's slots together.
"""

from collections.abc import Mapping

from torch import Tensor

from trainer.engine.learner import Learner
from trainer.engine.update import Applied, Contribution, StepTables, Update, UpdateState
from trainer.optim.optimizer import RuleOptimizer

PIECE = 2**21
"""The most weights that a CPU updates at once."""
_PIECES_ON_A_GPU = 24
"""Each costs some seventy launches there."""


def piece_size(weights: int, on_gpu: bool) -> int:
    """The most of so many weights that are updated at once."""
    return max(PIECE, -(-weights // _PIECES_ON_A_GPU) if on_gpu else 0)


class PiecewiseUpdate:
    """Applies an `Update` to one piece of the weights after another, with the same bits."""

    def __init__(self, learner: Learner, spike_factor: float | None) -> None:
        assert isinstance(learner.optimizer, RuleOptimizer)
        self._updates: list[tuple[slice, Update]] = []
        self._slots: dict[int, list[Tensor]] = {}
        size = piece_size(len(learner.weights), not learner.weights.is_cpu)
        for start in range(0, max(len(learner.weights), 1), size):
            piece = slice(start, start + size)
            optimizer = learner.optimizer.piece(piece)
            self._slots[start] = learner.optimizer.slots_within(learner.slots, piece)
            update = Update(optimizer, spike_factor, learner.scaler, learner.ema)
            self._updates.append((piece, update))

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
