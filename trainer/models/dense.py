"""Dense layers through oneDNN, on processors where that is twice as fast as torch's own MKL.

It rounds otherwise, so a model asks for it only where no stored run expects MKL's bits.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.runtime.device import is_readable, mkl_wastes_width
from trainer.torch_internals import onednn_linear

_FEWEST_WEIGHTS = 2**16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute what `functional.linear` does."""
    plain = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = weight.numel() >= _FEWEST_WEIGHTS and inputs.numel()
    if not (plain and large and is_readable(inputs) and mkl_wastes_width()):
        return functional.linear(inputs, weight, bias)
    outputs = cast(Tensor, _Product.apply(inputs, weight))  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias


def use_onednn(model: nn.Module) -> None:
    """Have a model's plain dense layers call `linear`. They keep their class's name."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    return cast(Tensor, onednn_linear(rows, weight, None, "none", [], ""))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (given,) = ctx.saved_tensors, of_outputs
        of_inputs = _product(given, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return of_inputs, None
        flat_given, flat_inputs = (t.reshape(-1, t.shape[-1]) for t in (given, inputs))
        return of_inputs, _product(flat_given.T, flat_inputs.T)
