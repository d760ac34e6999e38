"""The update's own tensors in the state. A resume may switch some of them on or off."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from trainer.engine.update import UpdateState
from trainer.state import AVERAGE, MODEL, Snapshot, TrainState


class LearnerState(TrainState):
    """Where a snapshot has none, a loss scale starts afresh, and an average from its weights."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        update_state: UpdateState,
        average: Mapping[str, Tensor],
    ) -> None:
        """`tensors` are the model's, the best and the optimizer's. `average` is by plain name."""
        optional = {f"guard/loss_scale.{name}": t for name, t in update_state.scaling.items()}
        if update_state.average:
            optional["guard/average_updates"] = update_state.average["updates"]
        self._initial = {name: tensor.to("cpu", copy=True) for name, tensor in optional.items()}
        self._averaged = list(average)
        super().__init__(
            {**tensors, "guard/typical_loss": update_state.typical_loss}
            | optional
            | {AVERAGE + name: tensor for name, tensor in average.items()}
        )

    def restore(self, snapshot: Snapshot) -> None:
        weights = snapshot.under(MODEL)
        average = {AVERAGE + name: weights[name] for name in self._averaged if name in weights}
        super().restore(replace(snapshot, tensors={**self._initial, **average, **snapshot.tensors}))
