"""A whole model that takes no memory."""

import contextlib
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from trainer.parallel.initial import InitialWeights, with_parameters
from trainer.runtime.calling import Inputs, call, map_tensors


def zeros_view(like: Tensor, device: torch.device | str) -> Tensor:
    """Zeros of that shape, in the memory of one."""
    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


class MetaModel:
    """A model with its names, shapes and ties, and with no memory for its parameters."""

    def __init__(
        self, build: Callable[[], nn.Module], example_for: Callable[[nn.Module], Inputs]
    ) -> None:
        """`example_for` gives a batch of inputs, as the model takes them."""
        self._build = build
        self.device = "cpu"
        """Where a stand-in runs: on the meta device, unless the model looks at values."""
        with contextlib.suppress(Exception), torch.no_grad():
            with torch.device("meta"):
                model = build()
            call(model.eval(), map_tensors(lambda tensor: tensor.to("meta"), example_for(model)))
            self.device = "meta"
        self.model = model.train() if self.device == "meta" else self.initial.model
        """For its names, shapes and ties."""
        self.example = example_for(self.model)

    @cached_property
    def initial(self) -> InitialWeights:
        """The record of its initial weights. Making it takes as long as to build the model."""
        return InitialWeights(self._build)

    def stand_in(self) -> nn.Module:
        """A copy that can be called on `device`, for the shapes of what it computes."""
        return with_parameters(self.model, lambda parameter: zeros_view(parameter, self.device))
