"""A whole model that takes no memory."""

import contextlib
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from trainer.parallel.initial import Initial, with_parameters
from trainer.runtime.calling import Inputs, call, map_tensors


def ghost(like: Tensor, device: torch.device | str) -> Tensor:
    """Zeros of that shape, in the memory of one."""
    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


class MetaModel:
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
    def initial(self) -> Initial:
        """It takes as long as to initialize the whole model."""
        return Initial(self._build)

    def stand_in(self) -> nn.Module:
        """A copy that can be called on `device`, for the shapes of what it computes."""
        return with_parameters(self.model, lambda parameter: ghost(parameter, self.device))
