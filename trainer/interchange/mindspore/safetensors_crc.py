"""The `crc_num` in the metadata of MindSpore's safetensors files.

It covers each tensor's name and then its bytes, in name order. But MindSpore 2.7 takes the bytes
with Python's `bytes()`, which turns an integer scalar n into n zeros.
"""

import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from trainer.checkpoint.format.tensors import to_array
from trainer.interchange.mindspore.entries import Unsupported

_MAX_ZEROS = 2**32
_BLOCK = 2**20


def crc_matches(tensors: Mapping[str, Tensor], stored: str) -> bool:
    """Whether `stored` is the CRC, with integer scalars taken in either way."""
    if stored == str(_crc(tensors, {})):
        return True
    zeros = {name: int(tensor.item()) for name, tensor in tensors.items() if _is_count(tensor)}
    if sum(zeros.values()) > _MAX_ZEROS:
        raise Unsupported(
            "Its integer scalars are too large for its crc_num to be checked: either it is "
            "damaged, or it must be saved again as a .ckpt."
        )
    return stored == str(_crc(tensors, zeros))


def _is_count(tensor: Tensor) -> bool:
    whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    return tensor.ndim == 0 and whole and int(tensor.item()) >= 0


def _crc(tensors: Mapping[str, Tensor], zeros: Mapping[str, int]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        for part in _zeros(zeros[name]) if name in zeros else [to_array(tensors[name]).data]:
            crc = zlib.crc32(part, crc)
    return crc


def _zeros(count: int) -> Iterator[bytes]:
    return (bytes(min(_BLOCK, count - start)) for start in range(0, count, _BLOCK))
