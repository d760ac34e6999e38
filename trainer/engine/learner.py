"""A model and its optimizer's state, laid out for the step."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.optim.optimizer import Optimizer, by_name
from trainer.state import BEST, MODEL, OPTIMIZER, TrainState


def trainable_sizes(model: nn.Module) -> dict[str, int]:
    return {name: p.numel() for name, p in model.named_parameters() if p.requires_grad}


class Learner:
    """Takes a model over: its trainable parameters become views of one flat vector.

    So the update is one kernel and the gradient one bucket, however many layers there are.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, device: torch.device) -> None:
        self.model = model.to(device)
        self.optimizer = optimizer
        self.device = device
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.weights = torch.cat([p.detach().flatten() for p in trainable.values()])
        for name, view in self.by_name(self.weights).items():
            trainable[name].data = view
        self.slots = optimizer.new_slots(self.weights)

        self.current: dict[str, Tensor] = dict(model.state_dict())
        self.buffers = {name: b for name, b in model.named_buffers() if name in self.current}
        """What a forward pass may change, such as batch statistics."""
        self.constants = {
            name: tensor.detach()
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if name not in trainable and name not in self.buffers
        }
        self.typical_loss = torch.zeros((), device=device)
        """A running mean, against which spikes are measured; 0 before the first step."""
        self.best = _copy_keeping_ties(self.current, shared=self.constants.values())
        self.state = TrainState(self._state_tensors())

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        return by_name(flat, self.optimizer.shapes)

    def keep_as_best(self) -> None:
        for name, tensor in self.best.items():
            tensor.copy_(self.current[name])

    def forward_with(self, tensors: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """The model in evaluation mode, on `current` or `best`."""
        on_device = {name: tensor.to(self.device) for name, tensor in tensors.items()}

        def forward(inputs: Tensor) -> Tensor:
            self.model.eval()
            try:
                outputs: Tensor = functional_call(self.model, on_device, inputs, tie_weights=False)
            finally:
                self.model.train()
            return outputs

        return forward

    def _state_tensors(self) -> dict[str, Tensor]:
        sections: Sequence[tuple[str, Mapping[str, Tensor]]] = [
            (MODEL, self.current),
            (BEST, self.best),
            (OPTIMIZER, self.optimizer.name_slots(self.slots)),
            ("guard/", {"typical_loss": self.typical_loss}),
        ]
        return {prefix + name: t for prefix, tensors in sections for name, t in tensors.items()}


def _copy_keeping_ties(
    tensors: Mapping[str, Tensor], shared: Iterable[Tensor]
) -> dict[str, Tensor]:
    """Copies in host memory. The `shared` tensors never change, and so need none."""
    copies = {(t.data_ptr(), t.shape): t for t in shared}
    for tensor in tensors.values():
        if (place := (tensor.data_ptr(), tensor.shape)) not in copies:
            copies[place] = tensor.to("cpu", copy=True)
    return {name: copies[t.data_ptr(), t.shape] for name, t in tensors.items()}
