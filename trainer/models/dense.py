"""Dense layers through oneDNN, on processors where that is twice as fast as torch's own MKL.

It rounds otherwise, so a model asks for it only where no stored run expects MKL's bits.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.runtime.device import is_amd_with_avx512, is_readable
from trainer.runtime.replay import as_one_operator, is_recording
from trainer.torch_internals import is_in_transform, onednn_linear

_FEWEST_WEIGHTS = 2**15
_FEWEST_PRODUCTS = 2**23
"""With so many multiplications, a layer of fewer weights gains too."""
_WHOLE = (Tensor, nn.Parameter)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute what `functional.linear` does."""
    if not (
        _is_eager(inputs) and _is_large(inputs, weight) and _suits_onednn(inputs, weight, bias)
    ):
        return functional.linear(inputs, weight, bias)
    return cast(Tensor, _Product.apply(inputs, weight, bias))  # type: ignore[no-untyped-call]


def _is_eager(inputs: Tensor) -> bool:
    return (is_readable(inputs) or is_recording()) and not is_in_transform()


def _is_large(inputs: Tensor, weight: Tensor) -> bool:
    return weight.numel() >= _FEWEST_WEIGHTS or inputs.numel() * len(weight) >= _FEWEST_PRODUCTS


def _suits_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    plain = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    dense = inputs.layout == weight.layout == torch.strided and not inputs.is_nested
    matrices = dense and weight.ndim == 2 and inputs.numel() > 0
    if not (plain and matrices and inputs.shape[-1:] == weight.shape[1:]):
        return False
    if bias is not None:  # oneDNN ignores its stride
        alike = bias.shape == weight.shape[:1] and bias.dtype == weight.dtype
        if not (alike and bias.is_contiguous() and type(bias) in _WHOLE):
            return False
    return type(weight) in _WHOLE and is_amd_with_avx512()


def use_onednn(model: nn.Module) -> None:
    """Have a model's plain dense layers call `linear`. They keep their class's name."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():  # oneDNN is given rows or columns with no gaps
        weight = weight.contiguous()
    return as_one_operator(onednn_linear, rows, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (given,) = ctx.saved_tensors, of_outputs
        # oneDNN's has no derivative, which a gradient of this gradient needs.
        product = functional.linear if torch.is_grad_enabled() else _product
        of_inputs = product(given, weight.T) if ctx.needs_input_grad[0] else None
        rows = given.reshape(-1, len(weight))
        of_weight = None if inputs is None else product(rows.T, inputs.reshape(len(rows), -1).T)
        return of_inputs, of_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
