"""RMS norm, with a backward pass of its own where torch has no fused kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.runtime.device import is_readable

EPSILON = 1e-6


class RMSNorm(nn.Module):
    """Scales the last axis to a root mean square of 1, in float32, and then by a learnt gain."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, states: Tensor) -> Tensor:
        states = states.to(self.weight.dtype)
        if is_readable(states) and states.requires_grad:
            normalized: Tensor = _EagerNorm.apply(states, self.weight)  # type: ignore[no-untyped-call]
            return normalized
        return functional.rms_norm(states, self.weight.shape, self.weight, EPSILON)


class _EagerNorm(torch.autograd.Function):
    """For an eager pass on a CPU, where autograd would go over the values a dozen times."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(EPSILON).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        states, weight, scale = ctx.saved_tensors
        # Layer norm's, around a mean of 0. It takes away the gradient's own mean, which goes back.
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            *(gradient, states, weight.shape, torch.zeros_like(scale), scale, weight, None),
            [True, True, False],
        )
        mean = (gradient @ weight)[..., None].div_(len(weight))
        return of_states.add_(mean.mul_(scale)), of_weight
