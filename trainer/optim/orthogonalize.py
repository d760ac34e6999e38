"""Newton-Schulz iterations, which move a matrix's singular values towards 1.

The polynomial is that of `torch.optim.Muon`. It is steep at 0 and does not converge, so it leaves
the values between about 0.7 and 1.2.
"""

import torch
from torch import Tensor

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
_MOST_STEPS_ON_GRAM = 5
"""Each multiplies by 12 the negative eigenvalues that rounding gave a Gram matrix."""


def orthogonalize(stack: Tensor, steps: int) -> Tensor:
    """Orthogonalize each matrix of a stack, in float32 on a CPU and in bfloat16 on a GPU."""
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
    stack = stack / norms.clamp(min=_LEAST_NORM)
    if not stack.is_cpu:
        stack = stack.bfloat16()
    short, long = sorted(stack.shape[1:])
    at_once = _MOST_STEPS_ON_GRAM if stack.dtype == torch.float32 and long > 1.5 * short else 1
    for done in range(0, steps, at_once):
        stack = _iterate(stack, min(at_once, steps - done))
    return stack.float()


def _iterate(stack: Tensor, steps: int) -> Tensor:
    """Take some steps with only two products along the longer side.

    A step multiplies a matrix by a polynomial of its Gram matrix, and so gives the next Gram matrix
    from small squares alone.
    """
    tall = stack.shape[1] > stack.shape[2]
    gram = stack.mT @ stack if tall else stack @ stack.mT
    factor = whole = _polynomial(gram)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        whole = whole @ factor if tall else factor @ whole
    return stack @ whole if tall else whole @ stack


def _polynomial(gram: Tensor) -> Tensor:
    places = torch.arange(gram.shape[1], dtype=torch.float32, device=gram.device)
    diagonal = (places == places[:, None]).to(gram.dtype) * _LINEAR
    return torch.add(diagonal, gram, alpha=_CUBIC).add_(gram @ gram, alpha=_QUINTIC)
