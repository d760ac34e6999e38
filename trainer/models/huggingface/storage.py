"""Gives memory to a model that was built on the meta device, without drawing its weights."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.torch_internals import is_in_torch_dispatch_mode

_FEWEST_MAPPED_BYTES = 2**16


def allocate(model: Any, make: Callable[[Tensor], Tensor]) -> None:
    """Compute the buffers, and replace each parameter by what `make` gives for it. Ties stay."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()  # as `from_pretrained` does it: only what has not been loaded
    made = {old: nn.Parameter(make(old), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        module._parameters.update({n: made[p] for n, p in module._parameters.items() if p in made})


def untouched_zeros(like: Tensor) -> Tensor:
    """Make zeros that take no memory until they are written to."""
    if like.nbytes < _FEWEST_MAPPED_BYTES:
        return torch.zeros_like(like, device="cpu")
    if is_in_torch_dispatch_mode():
        # A sharded model's build is recorded, and it would keep a copy of a tensor from outside.
        return torch.empty_like(like, device="cpu")
    pages = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)
