"""A model and its optimizer's state, laid out for the step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.engine.embeddings import EmbeddingTables
from trainer.engine.loss_scale import LossScaler
from trainer.engine.update import UpdateState, new_update_state, scaling_row
from trainer.optim.optimizer import Optimizer, by_name
from trainer.runtime.calling import Forward, Outputs
from trainer.schema.precision import EmaSpec
from trainer.state import AVERAGE, BEST, MODEL, OPTIMIZER, Snapshot, TrainState


class LearnerState(TrainState):
    """A state with the update's own tensors, some of which a resume may switch on or off.

    Where a snapshot has none, a loss scale starts afresh, and an average from its weights.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        update_state: UpdateState,
        average: Mapping[str, Tensor],
        embeddings: EmbeddingTables,
    ) -> None:
        """`tensors` are the model's, the best and the optimizer's. `average` is by plain name."""
        optional = {f"guard/loss_scale.{name}": t for name, t in update_state.scaling.items()}
        if update_state.average:
            optional["guard/average_updates"] = update_state.average["updates"]
        self._initial = {name: tensor.to("cpu", copy=True) for name, tensor in optional.items()}
        self._initial |= embeddings.without_average()
        self._averaged = [name for name in average if name not in embeddings.by_name]
        self._embeddings = embeddings
        super().__init__(
            {**tensors, **embeddings.state(), "guard/typical_loss": update_state.typical_loss}
            | optional
            | {AVERAGE + name: average[name] for name in self._averaged},
            embeddings.changes(),
        )

    def to_save(self) -> Snapshot:
        averages = {AVERAGE + name: t for name, t in self._embeddings.averages().items()}
        return replace(self.snapshot(), tensors={**self.tensors, **averages})

    def restore(self, snapshot: Snapshot) -> None:
        weights = snapshot.under(MODEL)
        average = {AVERAGE + name: weights[name] for name in self._averaged if name in weights}
        super().restore(replace(snapshot, tensors={**self._initial, **average, **snapshot.tensors}))
        self._embeddings.note_restored()


def trainable_sizes(model: nn.Module) -> dict[str, int]:
    """Map each trainable parameter's name to its number of values."""
    return {name: p.numel() for name, p in model.named_parameters() if p.requires_grad}


def first_names(model: nn.Module) -> dict[str, str]:
    """Map every name of a parameter or buffer to its first name. A tied one has several."""
    first: dict[Tensor, str] = {}
    tensors = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    return {name: first.setdefault(tensor, name) for name, tensor in tensors}


class Learner:
    """Holds a model's weights and optimizer state. Trainable parameters view one flat vector.

    So the update is one kernel and the gradient one bucket, however many layers there are. Only
    embedding tables lie apart.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        device: torch.device,
        scaler: LossScaler | None = None,
        ema: EmaSpec | None = None,
    ) -> None:
        self.model = model.to(device)
        self.device = device
        self.scaler = scaler
        self.ema = ema or EmaSpec()
        self.embeddings = EmbeddingTables(model, optimizer, self.ema)
        self._tables = tables = self.embeddings.by_name
        self.shapes = optimizer.shapes
        """Of all trainable parameters."""
        if tables:  # they keep their names in the optimizer, for its groups' patterns
            optimizer = optimizer.over({**self.shapes, **dict.fromkeys(tables, torch.Size([0]))})
        self.optimizer = optimizer

        trainable = {
            n: p for n, p in model.named_parameters() if p.requires_grad and n not in tables
        }
        flat = [p.detach().flatten() for p in trainable.values()]
        self.weights = torch.cat(flat or [torch.zeros(0, device=device)])
        for name, view in self.by_name(self.weights).items():
            trainable[name].data = view

        self.current: dict[str, Tensor] = dict(model.state_dict())
        self.buffers = {name: b for name, b in model.named_buffers() if name in self.current}
        """What a forward pass may change, such as batch statistics."""
        self.constants = {
            name: tensor.detach()
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if name not in trainable and name not in self.buffers
        }
        self.update_state = new_update_state(
            self.weights, self.buffers, optimizer, scaler, self.ema
        )
        self.slots = self.update_state.slots
        self.average = self._average_by_name() | self.embeddings.averages()
        """Like `current`, or empty if no average is kept. A table's may be out of date."""
        self.best = _copy_keeping_ties(self.current, shared=self.constants.values())
        self.best |= {name: table.best for name, table in tables.items()}
        self.frozen_names = [
            name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad and name in self.current
        ]
        self.frozen = {name: self.current[name] for name in self.frozen_names}
        """Parameters that never change. `current`, `average` and `best` share them, in the type
        that the model gave them, and they are no part of the state."""
        self.copy_prefixes = (BEST, AVERAGE) if self.average else (BEST,)
        """Those, besides `model/`, under which the state has a copy of the weights."""
        average = self._without_frozen(self.average)
        self.state = LearnerState(
            self._state_tensors(), self.update_state, average, self.embeddings
        )

    @property
    def delivered(self) -> dict[str, Tensor]:
        """What is evaluated, and becomes the best weights and the result."""
        if not self.ema.delivered:
            return self.current
        return self.average | self.embeddings.averages()

    def stored_tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds: the state, and the frozen tensors under every prefix."""
        prefixes = (MODEL, *self.copy_prefixes)
        frozen = {p + name: tensor for p in prefixes for name, tensor in self.frozen.items()}
        weights = {MODEL + name: tensor for name, tensor in self.current.items()}
        return {**weights, **self.state.to_save().tensors, **frozen}

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """View a flat vector as the trainable parameters, embedding tables aside."""
        views = by_name(flat, self.optimizer.shapes)
        return {name: view for name, view in views.items() if name not in self._tables}

    def keep_as_best(self) -> None:
        """Copy the delivered weights to `best`."""
        delivered = self.delivered
        for name, tensor in self._without_frozen(self.best).items():
            if table := self._tables.get(name):
                table.keep_as_best(self.ema.delivered)
            else:
                tensor.copy_(delivered[name])

    def scaling(self) -> dict[str, float]:
        """The log's fields for the present loss scale, if there is one."""
        if not self.scaler:
            return {}
        return scaling_row(*map(float, self.scaler.logged(self.update_state.scaling)))

    def forward_with(self, tensors: Mapping[str, Tensor]) -> Forward:
        """Make a function that runs the model in evaluation mode on the given weights."""
        on_device = {name: tensor.to(self.device) for name, tensor in tensors.items()}

        def forward(*args: Tensor, **kwargs: Tensor) -> Outputs:
            self.model.eval()
            try:
                return functional_call(self.model, on_device, args, kwargs, tie_weights=False)
            finally:
                self.model.train()

        return forward

    def _average_by_name(self) -> dict[str, Tensor]:
        if not self.update_state.average:
            return {}
        averages = (
            self.by_name(self.update_state.average["weights"]) | self.update_state.average_buffers
        )
        # By place, since a tied tensor has several names. What is not averaged is the model's own.
        at = {_place(self.current[name]): average for name, average in averages.items()}
        return {name: at.get(_place(tensor), tensor) for name, tensor in self.current.items()}

    def _without_frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name not in self.frozen}

    def _state_tensors(self) -> dict[str, Tensor]:
        sections: Sequence[tuple[str, Mapping[str, Tensor]]] = [
            (MODEL, self._without_frozen(self.current)),
            (BEST, self._without_frozen(self.best)),
            (OPTIMIZER, self.optimizer.name_slots(self.slots)),
        ]
        return {prefix + name: t for prefix, tensors in sections for name, t in tensors.items()}


def _copy_keeping_ties(
    tensors: Mapping[str, Tensor], shared: Iterable[Tensor]
) -> dict[str, Tensor]:
    """Copy tensors to host memory, except the `shared` ones, which never change."""
    copies = {_place(tensor): tensor for tensor in shared}
    for tensor in tensors.values():
        if _place(tensor) not in copies:
            copies[_place(tensor)] = tensor.to("cpu", copy=True)
    return {name: copies[_place(tensor)] for name, tensor in tensors.items()}


def _place(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape
