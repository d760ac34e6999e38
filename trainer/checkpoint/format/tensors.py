"""Converts torch's tensors to stored bytes, and finds the tied ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.checkpoint.format.arrays import Array
from trainer.errors import RunError

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def untie(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the distinct tensors, and a map from each further name to the name that is kept."""
    distinct: dict[str, Tensor] = {}
    tied: dict[str, str] = {}
    owners: dict[object, str] = {}
    for name in sorted(tensors):
        tensor = tensors[name]
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        owner = owners.setdefault(view, name) if tensor.numel() else name
        if owner == name:
            distinct[name] = tensor
        else:
            tied[name] = owner
    return distinct, tied


def dtype_name(dtype: torch.dtype) -> str:
    """The name that safetensors has for a type."""
    if dtype not in _NAMES:
        raise RunError(f"A tensor of type {dtype} cannot be stored as safetensors.")
    return _NAMES[dtype]


def to_array(tensor: Tensor) -> Array:
    """View a tensor as bytes. It is copied unless it is on the CPU and contiguous."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return Array(dtype_name(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy().data)
